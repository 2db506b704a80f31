import { bringIntoView, showAnswers } from "./answers.js";
import { Api, ApiError } from "./api.js";
import { Connection } from "./connection.js";
import { byId, say } from "./dom.js";
import { DraftError, requestJson } from "./draft.js";
import { Drafts } from "./drafts.js";
import { Editor } from "./editor.js";
import { loadQuestions } from "./loading.js";
import { chosenOptions, settingsAreEdited, showGates, suitServer } from "./settings.js";
import { Source } from "./source.js";

let deciding = null;
const results = new WeakMap(); // each draft's last result, so that looking at another loses nothing

const api = new Api();
const editor = new Editor(edited);
const drafts = new Drafts(opened);
const connection = new Connection(api, serverChanged);
const source = new Source(api, connection, { draft: () => drafts.current, body, result: currentResult });

/** The page's own calls add a trace. The code to take away does not. */
function body(moreOptions = {}) {
  const options = { ...chosenOptions(), ...moreOptions };
  return requestJson(drafts.current, { model: byId("model").value, options, limits: connection.card?.limits });
}

/** What has happened since a result came, if it no longer holds. */
function whyStale(result) {
  const { card } = connection;
  if (card && result.reply.model !== card.model) return "the model changed";
  if (card && result.reply.x_profile !== card.settings.profile) return "the profile changed";
  try {
    if (result.body === body()) return null;
  } catch (error) {
    if (!(error instanceof DraftError)) throw error;
  }
  return "your edit";
}

function currentResult() {
  const result = results.get(drafts.current);
  return result && !whyStale(result) ? result : null;
}

function refresh() {
  const { profile } = connection;
  showGates(Boolean(profile.hash));
  editor.markCalibrated(profile);
  say(byId("load-notes"), drafts.current.notes ?? profile.note);
  byId("profile-gates").hidden = !(profile.hash && byId("own-gates").checked);

  const result = results.get(drafts.current);
  const stale = result && whyStale(result);
  byId("results").classList.toggle("stale", Boolean(stale));
  byId("results-title").textContent = stale ? `Answers, before ${stale}` : "Answers";
  source.refresh();
}

function clearError() {
  say(byId("error"));
  byId("cut").hidden = true;
  for (const field of document.querySelectorAll("[aria-invalid]")) field.ariaInvalid = null;
}

function edited() {
  clearError();
  refresh();
}

function opened() {
  deciding?.abort();
  editor.show(drafts.current);
  showAnswers(results.get(drafts.current));
  edited();
}

function serverChanged() {
  const { card, profile } = connection;
  if (card) {
    suitServer(card);
    const inUse = Boolean(deciding) || results.has(drafts.current);
    drafts.suitServer(profile, { hasModel: card.read !== "none", inUse });
  }
  refresh();
}

/** The file's questions open beside the examples, with the state so far, and so replace nothing. */
async function load(file) {
  const { state, isJson } = drafts.current;
  try {
    drafts.addFile({ title: file.name, state, isJson, ...(await loadQuestions(api, file)) });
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
  const sent = { body: body(), questions: structuredClone(drafts.current.questions), ownGates: byId("own-gates").checked };
  const began = performance.now();
  const reply = await api.call("v1/systemone", { body: body({ trace: true }), signal });
  return { ...sent, reply, ms: performance.now() - began };
}

async function report(error) {
  if (error instanceof DraftError) editor.blame(error);
  else if (!(error instanceof ApiError)) throw error;
  say(byId("error"), error.message);
  const mayCut = !byId("truncate").checked && !byId("truncate").disabled;
  byId("cut").hidden = !(error.isTooLong && mayCut);
  if (error.status === 401 && (await connection.check())) {
    say(byId("error"), "Enter the server's key first.");
    byId("key").focus();
  }
}

async function decide() {
  if (deciding) return;
  const controller = new AbortController();
  clearError();
  setDeciding(controller);
  try {
    const result = await ask(controller.signal);
    results.set(drafts.current, result);
    showAnswers(result);
    refresh();
    bringIntoView();
  } catch (error) {
    if (!controller.signal.aborted) report(error);
  } finally {
    setDeciding(null);
  }
}

/** Set a checkbox, and decide again. */
function decideWith(id, checked) {
  byId(id).checked = checked;
  byId("decide").focus();
  edited();
  decide();
}

byId("load").onclick = () => byId("file").click();
byId("file").onchange = ({ target }) => {
  if (target.files.length) load(target.files[0]);
  target.value = ""; // or the same file, once mended, could not be chosen again
};
// The page stores nothing, since a state may be private. So it asks before an edit is lost.
addEventListener("beforeunload", (event) => {
  if (drafts.anyIsEdited || settingsAreEdited()) event.preventDefault();
});
byId("request").oninput = edited;
byId("request").onsubmit = (event) => {
  event.preventDefault();
  decide();
};
byId("cut").onclick = () => decideWith("truncate", true);
byId("use-profile").onclick = () => decideWith("own-gates", false);
byId("stop").onclick = () => deciding?.abort();
document.onkeydown = (event) => {
  if (event.key === "Escape") deciding?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    decide();
  }
};
if (/Mac|iPhone|iPad/.test(navigator.userAgent)) byId("modifier").textContent = "⌘";

drafts.open(drafts.current);
connection.check();
