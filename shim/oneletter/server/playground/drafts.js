// The row of drafts: the profile's questions, the examples and loaded files. Each keeps its edits.

import { byId, el } from "./dom.js";
import { BLANK, EXAMPLES } from "./examples.js";

export class Drafts {
  #opened;
  #listed = new Map(); // for each draft: its button, its kind, and what it held when it came
  current = EXAMPLES[0];

  /** `opened` is called when another draft has become the current one. */
  constructor(opened) {
    this.#opened = opened;
    this.#listExamples();
    byId("examples").append(this.#button(BLANK, "blank"));
  }

  get anyIsEdited() {
    return [...this.#listed.keys()].some((draft) => this.#isEdited(draft));
  }

  open(draft) {
    this.current = draft;
    for (const [listed, { button }] of this.#listed) button.ariaPressed = String(listed === draft);
    this.#opened();
  }

  addFile(draft) {
    byId("examples").append(this.#button(draft, "file"));
    this.open(draft);
  }

  /**
   * List what this server can answer. With no model, that is only its profile's questions. An edited draft stays,
   * though not as “calibrated”. New questions open by themselves, unless the current draft is edited or `inUse`.
   */
  suitServer(profile, { hasModel, inUse }) {
    const offered = new Map(profile.drafts.map((draft) => [JSON.stringify(draft), draft]));
    for (const [draft, { button, kind, untouched }] of this.#listed) {
      const wasOffered = kind === "profile" && offered.delete(untouched);
      const isOutdated = (kind === "profile" && !wasOffered) || (kind === "example" && !hasModel);
      if (kind === "profile") button.textContent = wasOffered ? draft.title : "Earlier questions";
      if (isOutdated && !this.#isEdited(draft)) this.#remove(draft);
    }
    if (hasModel) this.#listExamples();
    const added = [...offered.values()].map((draft) => structuredClone(draft));
    byId("examples").prepend(...added.map((draft) => this.#button(draft, "profile")));

    if (!this.#listed.has(this.current)) this.open(added[0] ?? this.#first());
    else if (added.length && !inUse && !this.#isEdited(this.current)) this.open(added[0]);
  }

  #listExamples() {
    for (const example of EXAMPLES.filter((draft) => !this.#listed.has(draft))) {
      byId("examples").insertBefore(this.#button(example, "example"), this.#listed.get(BLANK)?.button ?? null);
    }
  }

  #button(draft, kind) {
    const button = el("button", { type: "button", ariaPressed: "false", onclick: () => this.open(draft) }, draft.title);
    this.#listed.set(draft, { button, kind, untouched: JSON.stringify(draft) });
    return button;
  }

  #remove(draft) {
    this.#listed.get(draft).button.remove();
    this.#listed.delete(draft);
  }

  #first() {
    return [...this.#listed.keys()].find((draft) => this.#listed.get(draft).button === byId("examples").firstChild);
  }

  #isEdited(draft) {
    return JSON.stringify(draft) !== this.#listed.get(draft).untouched;
  }
}
