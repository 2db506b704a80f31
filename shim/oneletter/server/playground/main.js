import { bringIntoView, showAnswers } from "./answers.js";
import { Api, ApiError } from "./api.js";
import { Connection } from "./connection.js";
import { byId, el, say } from "./dom.js";
import { DraftError, requestJson } from "./draft.js";
import { Editor } from "./editor.js";
import { EXAMPLES } from "./examples.js";
import { loadQuestions } from "./loading.js";
import { Source } from "./source.js";

// Each example keeps its edits and its last result, so that looking at another loses nothing.
let draft = EXAMPLES[0];
let deciding = null;
const results = new Map();
const drafts = new Map(); // each one's button, and what it held when it came

const api = new Api();
const editor = new Editor(changed);
const connection = new Connection(api, changed);
const source = new Source(api, connection, () => ({ draft, body }));

function body() {
  const steps = ["reread", "reason", "none_of_these"].filter((name) => byId(name).checked);
  const options = Object.fromEntries(steps.map((name) => [name, true]));
  const share = (id) => Number((byId(id).valueAsNumber / 100).toPrecision(12));
  if (byId("own-gates").checked) options.gates = { act: share("act"), confirm: share("confirm") };
  const model = byId("model").value;
  return requestJson(draft, { model, options, limits: model ? undefined : connection.limits });
}

function markIfStale() {
  let stale = results.has(draft);
  try {
    stale &&= results.get(draft).body !== body();
  } catch (error) {
    if (!(error instanceof DraftError)) throw error;
  }
  byId("results").classList.toggle("stale", stale);
  byId("results-title").textContent = stale ? "Answers, before your edit" : "Answers";
}

function changed() {
  say(byId("error"));
  for (const field of document.querySelectorAll("[aria-invalid]")) field.ariaInvalid = null;
  byId("act").disabled = byId("confirm").disabled = !byId("own-gates").checked;
  markIfStale();
  source.refresh();
}

function open(example) {
  deciding?.abort();
  draft = example;
  for (const [each, { button }] of drafts) button.ariaPressed = String(each === draft);
  say(byId("load-notes"), draft.notes);
  editor.show(draft);
  showAnswers(results.get(draft));
  changed();
}

function offer(each) {
  const button = el("button", { type: "button", onclick: () => open(each) }, each.title);
  byId("examples").append(button);
  drafts.set(each, { button, untouched: JSON.stringify(each) });
}

/** The file's questions open beside the examples, with the state so far, and so replace nothing. */
async function load(file) {
  try {
    const loaded = { title: file.name, state: draft.state, isJson: draft.isJson, ...(await loadQuestions(api, file)) };
    offer(loaded);
    open(loaded);
  } catch (error) {
    report(error);
  }
}

function setDeciding(controller) {
  deciding = controller;
  if (!controller && document.activeElement === byId("stop")) byId("decide").focus();
  byId("stop").hidden = !controller;
  byId("decide").textContent = controller ? "Deciding…" : "Decide";
  byId("results").ariaBusy = controller ? "true" : null;
}

async function ask(signal) {
  const sent = { body: body(), questions: structuredClone(draft.questions) };
  const options = { body: sent.body, signal };
  const inspecting = api.call("inspect", options).catch(() => null); // only for the letters
  const began = performance.now();
  const reply = await api.call("v1/systemone", options);
  const result = { ...sent, reply, ms: performance.now() - began, inspection: await inspecting };
  signal.throwIfAborted();
  return result;
}

async function report(error) {
  if (error instanceof DraftError) editor.blame(error);
  else if (!(error instanceof ApiError)) throw error;
  say(byId("error"), error.message);
  if (error instanceof ApiError && (await connection.check())) {
    say(byId("error"), "Enter the server's key first.");
    byId("key").focus();
  }
}

async function decide() {
  if (deciding) return;
  const controller = new AbortController();
  say(byId("error"));
  setDeciding(controller);
  try {
    results.set(draft, await ask(controller.signal));
    showAnswers(results.get(draft));
    markIfStale();
    bringIntoView();
  } catch (error) {
    if (!controller.signal.aborted) report(error);
  } finally {
    setDeciding(null);
  }
}

EXAMPLES.forEach(offer);
byId("load").onclick = () => byId("file").click();
byId("file").onchange = ({ target }) => {
  if (target.files.length) load(target.files[0]);
  target.value = ""; // or the same file, once mended, could not be chosen again
};
// The page stores nothing, since a state may be private. So it asks before an edit is lost.
addEventListener("beforeunload", (event) => {
  if ([...drafts].some(([each, { untouched }]) => JSON.stringify(each) !== untouched)) event.preventDefault();
});
byId("request").oninput = changed;
byId("request").onsubmit = (event) => {
  event.preventDefault();
  decide();
};
byId("stop").onclick = () => deciding?.abort();
document.onkeydown = (event) => {
  if (event.key === "Escape") deciding?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    decide();
  }
};
if (/Mac|iPhone|iPad/.test(navigator.userAgent)) byId("modifier").textContent = "⌘";

open(draft);
connection.check();
