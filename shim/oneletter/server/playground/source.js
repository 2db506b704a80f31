// The tabs under the answers: what is read, and the request in forms to take away.

import { byId, count, el, say } from "./dom.js";
import { DraftError, questionsJson } from "./draft.js";
import { pretty, quote } from "./json.js";
import { readsAhead, readsOf } from "./reads.js";
import { curl, javascript, python } from "./snippets.js";

const PROMPT = "Prompt";
const FILE = "Questions file";
const CODE = { curl, Python: python, JavaScript: javascript };
const TYPING_PAUSE_MS = 350;

export class Source {
  #api;
  #connection;
  #current;
  #tab;
  #inspection = null;
  #whyNoPrompt = "";
  #inspecting = new AbortController();

  /** `current` has three functions: the `draft`, its request's `body`, and its `result` if that still holds. */
  constructor(api, connection, current) {
    this.#api = api;
    this.#connection = connection;
    this.#current = current;
    const tabs = [PROMPT, ...Object.keys(CODE), FILE].map((name, index) =>
      el("button", { type: "button", role: "tab", id: `tab-${index}`, onclick: () => this.#select(tabs[index]) }, name),
    );
    byId("tabs").append(...tabs);
    byId("tabs").onkeydown = (event) => {
      const at = tabs.indexOf(event.target);
      const next = { ArrowLeft: at - 1, ArrowRight: (at + 1) % tabs.length, Home: 0, End: -1 }[event.key];
      if (next === undefined) return;
      event.preventDefault();
      tabs.at(next).focus();
      this.#select(tabs.at(next));
    };
    byId("prompt-of").onchange = () => this.#draw();
    byId("copy").onclick = copy;
    byId("download").onclick = download;
    this.#select(tabs[0]);
  }

  /** Follow a change in the request. Until it has a result, the server says what it would read, and runs no model. */
  refresh() {
    this.#inspecting.abort();
    this.#inspecting = new AbortController();
    const { signal } = this.#inspecting;
    byId("panel").ariaBusy = "true";
    this.#draw();
    setTimeout(() => signal.aborted || this.#inspect(signal), TYPING_PAUSE_MS);
  }

  async #inspect(signal) {
    let inspection = null;
    try {
      inspection = await this.#api.call("inspect", { body: this.#current.body({ trace: true }), signal });
    } catch (error) {
      if (signal.aborted) return;
      this.#whyNoPrompt = error.status === 401 ? "The prompt appears once the server has its key." : error.message;
    }
    this.#inspection = inspection;
    const size = [inspection?.input_tokens && count(inspection.input_tokens, "token"), inspection?.fits === false && "too long for the model"];
    byId("size").textContent = size.filter(Boolean).join(": ");
    byId("panel").ariaBusy = null;
    this.#draw();
  }

  #select(chosen) {
    for (const tab of byId("tabs").children) {
      Object.assign(tab, { ariaSelected: String(tab === chosen), tabIndex: tab === chosen ? 0 : -1 });
    }
    byId("panel").setAttribute("aria-labelledby", chosen.id);
    this.#tab = chosen.textContent;
    this.#draw();
  }

  #code() {
    if (this.#tab === FILE) return pretty(questionsJson(this.#current.draft()));
    return CODE[this.#tab](this.#api.url("v1/systemone"), this.#current.body(), this.#connection.keyed);
  }

  #reads() {
    const reply = this.#current.result()?.reply;
    const known = reply?.answers ?? this.#inspection?.questions;
    if (!known) throw new DraftError(this.#whyNoPrompt);
    const id = this.#pickQuestion(Object.keys(known));
    return reply ? readsOf(known[id], reply.model) : readsAhead(known[id]);
  }

  /** List the ids in the picker, and return the chosen one. */
  #pickQuestion(ids) {
    const picker = byId("prompt-of");
    const listed = [...picker.options].map(({ value }) => value);
    if (quote(listed) !== quote(ids)) {
      const chosen = picker.value;
      picker.replaceChildren(...ids.map((value) => el("option", { value, selected: value === chosen }, value)));
    }
    return picker.value;
  }

  #draw() {
    let blocks = [];
    let reads = null;
    let problem = "";
    try {
      reads = this.#tab === PROMPT ? this.#reads() : null;
      blocks = reads?.figures ?? [el("pre", {}, this.#code())];
    } catch (error) {
      if (!(error instanceof DraftError)) throw error;
      problem = error.message;
    }
    // Drawing the same again would drop what the user has selected.
    const text = blocks.map((block) => block.textContent).join("");
    if (byId("code").textContent !== text) byId("code").replaceChildren(...blocks);
    byId("code").hidden = !blocks.length;
    say(byId("no-code"), problem);
    byId("prompts").hidden = !reads;
    say(byId("prompts-heading"), reads?.heading);
    say(byId("who-reads"), reads?.words);
    byId("download").hidden = this.#tab !== FILE;
    byId("copy").disabled = byId("download").disabled = !shownText();
  }
}

const shownText = () => [...byId("code").querySelectorAll("pre")].map((block) => block.textContent).join("\n\n");

async function copy() {
  let copied = true;
  try {
    await navigator.clipboard.writeText(shownText());
  } catch {
    // Over plain HTTP, only localhost has the clipboard API.
    getSelection().selectAllChildren(byId("code"));
    copied = document.execCommand("copy");
  }
  byId("copy").textContent = copied ? "Copied" : "Selected";
  setTimeout(() => (byId("copy").textContent = "Copy"), 1500);
}

function download() {
  const href = URL.createObjectURL(new Blob([shownText(), "\n"], { type: "application/json" }));
  el("a", { href, download: "questions.json" }).click();
  URL.revokeObjectURL(href);
}
