// The tabs under the answers: the exact prompt, and the request in forms to take away.

import { byId, count, el, say } from "./dom.js";
import { DraftError, questionsJson } from "./draft.js";
import { pretty } from "./json.js";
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

  /** `current` gives the draft, and a function for its request. */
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

  /** Follow a change in the request. The prompts come from the server, which does not run the model for them. */
  refresh() {
    this.#inspecting.abort();
    const { signal } = (this.#inspecting = new AbortController());
    byId("panel").ariaBusy = "true";
    this.#draw();
    setTimeout(() => signal.aborted || this.#inspect(signal), TYPING_PAUSE_MS);
  }

  async #inspect(signal) {
    const { draft, body } = this.#current();
    let inspection = null;
    this.#connection.checkTwice(); // the engine may have stopped while the user typed
    try {
      inspection = await this.#api.call("inspect", { body: body(), signal });
    } catch (error) {
      if (signal.aborted) return;
      this.#whyNoPrompt = error.status === 401 ? "The prompt appears once the server has its key." : error.message;
    }
    this.#inspection = inspection;
    const picker = byId("prompt-of");
    const chosen = picker.value;
    const ids = inspection ? draft.questions.map(({ id }) => id.trim()) : [];
    picker.replaceChildren(...ids.map((value) => el("option", { value, selected: value === chosen }, value)));
    const size = inspection ? count(inspection.input_tokens, "token") : "";
    byId("size").textContent = inspection?.fits === false ? `${size}: too long for the model` : size;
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

  #text() {
    const { draft, body } = this.#current();
    if (this.#tab === FILE) return pretty(questionsJson(draft));
    if (this.#tab !== PROMPT) return CODE[this.#tab](this.#api.url("v1/systemone"), body(), this.#connection.keyed);
    if (!this.#inspection) throw new DraftError(this.#whyNoPrompt);
    const { prompt } = this.#inspection.questions[byId("prompt-of").value];
    if (!prompt) throw new DraftError("The server does not show this prompt.");
    return prompt;
  }

  #draw() {
    let [text, problem] = ["", ""];
    try {
      text = this.#text();
    } catch (error) {
      if (!(error instanceof DraftError)) throw error;
      problem = error.message;
    }
    say(byId("code"), text);
    say(byId("no-code"), problem);
    byId("prompts").hidden = this.#tab !== PROMPT || !this.#inspection;
    byId("download").hidden = this.#tab !== FILE;
    byId("copy").disabled = byId("download").disabled = !text;
  }
}

async function copy() {
  let copied = true;
  try {
    await navigator.clipboard.writeText(byId("code").textContent);
  } catch {
    // Over plain HTTP, only localhost has the clipboard API.
    getSelection().selectAllChildren(byId("code"));
    copied = document.execCommand("copy");
  }
  byId("copy").textContent = copied ? "Copied" : "Selected";
  setTimeout(() => (byId("copy").textContent = "Copy"), 1500);
}

function download() {
  const href = URL.createObjectURL(new Blob([byId("code").textContent, "\n"], { type: "application/json" }));
  el("a", { href, download: "questions.json" }).click();
  URL.revokeObjectURL(href);
}
