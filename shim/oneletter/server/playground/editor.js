// The question cards. Each field writes straight into the draft; adding or removing anything draws the cards again.

import { byId, el } from "./dom.js";
import { newQuestion, newRow, TYPES } from "./draft.js";

const ROW_NOUNS = { choice: "option", score: "level" };

export class Editor {
  #draft;
  #changed;
  #fields = [];

  constructor(changed) {
    this.#changed = changed;
    byId("state").oninput = ({ target }) => (this.#draft.state = target.value);
    byId("is-json").oninput = ({ target }) => {
      this.#draft.isJson = target.checked;
      byId("state").classList.toggle("mono", target.checked);
    };
    for (const [type, name] of Object.entries(TYPES)) {
      const properties = { type: "button", ariaLabel: `Add a question: ${name}`, onclick: () => this.#add(type) };
      byId("add").append(el("button", properties, `+ ${name}`));
    }
  }

  show(draft) {
    this.#draft = draft;
    byId("state").value = draft.state;
    byId("state").ariaInvalid = null;
    byId("state").classList.toggle("mono", Boolean(draft.isJson));
    byId("is-json").checked = Boolean(draft.isJson);
    this.#draw();
  }

  /** Mark the field that a DraftError is about, and go to it. */
  blame({ owner, key }) {
    const field = this.#find(owner, key);
    if (!field) return;
    field.ariaInvalid = "true";
    field.focus();
  }

  #find(owner, key) {
    return this.#fields.find((each) => each.owner === owner && each.key === key)?.node;
  }

  #draw() {
    this.#fields = [{ owner: this.#draft, key: "state", node: byId("state") }];
    byId("questions").replaceChildren(...this.#draft.questions.map((each, index) => this.#card(each, index)));
  }

  /** The focus goes to a field nearby, since whatever had it is gone. */
  #redraw(owner, key) {
    this.#draw();
    (this.#find(owner, key) ?? byId("add").firstChild).focus();
    this.#changed();
  }

  #add(type) {
    const { questions } = this.#draft;
    let number = questions.length + 1;
    while (questions.some(({ id }) => id === `question_${number}`)) number += 1;
    questions.push(newQuestion(`question_${number}`, type));
    this.#redraw(questions.at(-1), "instructions");
  }

  #field(tag, owner, key, properties, ...children) {
    const node = el(tag, { oninput: () => (owner[key] = node.value), ...properties }, ...children);
    node.value = owner[key];
    this.#fields.push({ owner, key, node });
    return node;
  }

  #text(owner, key, properties) {
    return this.#field("textarea", owner, key, { rows: 1, dir: "auto", ...properties });
  }

  #remover(list, index, name, focusKey) {
    const onclick = () => {
      list.splice(index, 1);
      this.#redraw(list[index] ?? list.at(-1), focusKey);
    };
    return el("button", { type: "button", className: "remove", ariaLabel: `Remove ${name}`, title: "Remove", onclick }, "×");
  }

  #card(question, index) {
    const types = Object.entries(TYPES).map(([value, name]) => el("option", { value }, name));
    const retype = ({ target }) => {
      question.type = target.value;
      this.#redraw(question, "type");
    };
    return el(
      "div",
      { className: "card question", role: "group", ariaLabel: `Question ${index + 1}` },
      el(
        "div",
        { className: "question-top" },
        this.#field("input", question, "id", { className: "id mono", ariaLabel: "Name", placeholder: "name" }),
        this.#text(question, "instructions", { className: "asks", ariaLabel: "Question", placeholder: "What do you want to know?" }),
        this.#field("select", question, "type", { ariaLabel: "Type", oninput: retype }, ...types),
        this.#remover(this.#draft.questions, index, "this question", "id"),
      ),
      question.type === "noul" ? this.#sides(question.rows.noul) : this.#rows(question.type, question.rows[question.type]),
    );
  }

  #sides(rows) {
    const side = (row, index) => {
      const word = index ? "No" : "Yes";
      const text = this.#text(row, "text", { ariaLabel: `What ${word} means`, placeholder: `${word} means… (optional)` });
      return el("div", { className: "row" }, keycap(letter(index)), text);
    };
    return el("div", { className: "sides" }, ...rows.map(side));
  }

  #rows(type, rows) {
    const noun = ROW_NOUNS[type];
    const first = type === "choice" ? "name" : "text";
    const line = (row, index) => {
      const name = `${noun} ${type === "choice" ? index + 1 : index}`;
      const hint = type === "choice" ? "What it means (optional)" : index ? "The next level up" : "The lowest level";
      return el(
        "div",
        { className: "row" },
        keycap(letter(index)),
        type === "choice"
          ? this.#field("input", row, "name", { className: "name", ariaLabel: `Name of ${name}`, placeholder: "Option" })
          : el("span", { className: "level", ariaHidden: "true" }, String(index)),
        this.#text(row, "text", { ariaLabel: `Meaning of ${name}`, placeholder: hint }),
        rows.length > 1 && this.#remover(rows, index, name, first),
      );
    };
    const onclick = () => {
      rows.push(newRow());
      this.#redraw(rows.at(-1), first);
    };
    return el("div", {}, ...rows.map(line), el("button", { type: "button", className: "more", onclick }, `+ Add ${noun}`));
  }
}

// Past Z, the labels depend on the model's tokenizer.
const letter = (index) => (index < 26 ? String.fromCharCode(65 + index) : "·");

export const keycap = (letters) => el("span", { className: "keycap", ariaHidden: "true" }, letters);
