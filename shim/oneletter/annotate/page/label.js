import { ask, Disconnected } from "./api.js";
import { foldResult, isCalibrating, showCalibration, watchButtons } from "./calibration.js";
import { Choices } from "./choices.js";
import { byId, count, el, say } from "./dom.js";
import { refreshForecast } from "./forecast.js";
import { Input } from "./input.js";
import { labellerName, watchName } from "./name.js";

const POLL_MS = 2000;
const CALIBRATING_POLL_MS = 500;
const IDLE_MS = 180_000; // after this, the page stops keeping its row

const choices = new Choices(give);
const input = new Input(press, choices);
let questions = null;
let file = "";
let shown = { turn: null };
let revision = null;
let moves = 0;
let activeAt = performance.now();
let isDisconnected = false;
let isLabelLost = false; // a label was given while the page was disconnected

/* Moves */

function move(action, details) {
  if (input.busy) return;
  moves += 1;
  input.during(async () => {
    try {
      show(await ask(action, { wording: shown.wording, ...details }));
    } catch (error) {
      showFailure(error, action);
      return false;
    }
    if (action === "label" || action === "undo") {
      input.settle();
      foldResult();
    }
    return !shown.notice;
  });
}

function give(outcome) {
  if (shown.turn) move("label", { turn: shown.turn, outcome });
}

const nextRow = () => move(questions ? "turn" : "start");

/** Whether the key was one of ours. */
function press(key) {
  const letters = !choices.searching && choices.keyed;
  if ((key === "ArrowLeft" && !choices.typed) || (key === "u" && letters)) move("undo");
  else if ((key === "ArrowRight" && !choices.typed) || (key === "s" && letters)) give(null);
  else return Boolean(shown.turn) && choices.press(key);
  return true;
}

/** Keep this person's row, and learn what the team has done. The row that they are reading changes only with the questions. */
async function poll() {
  const isActive = performance.now() - activeAt < IDLE_MS;
  const movesBefore = moves;
  if (labellerName() && !input.busy) {
    try {
      const status = await ask("poll", { turn: isActive ? shown.turn : null });
      if (moves === movesBefore) {
        showStatus(status);
        if (status.wording !== shown.wording || (!shown.turn && isActive)) nextRow();
      }
    } catch (error) {
      showFailure(error, "poll");
    }
  }
  setTimeout(poll, isCalibrating() ? CALIBRATING_POLL_MS : POLL_MS);
}

/* Drawing */

function show(view) {
  const isNewRow = JSON.stringify(view.fields) !== JSON.stringify(shown.fields);
  ({ questions = questions, file = file } = view);
  shown = view;
  showStatus(view);
  say(byId("fault"), view.notice);
  byId("skip").disabled = byId("asking").hidden = !view.turn;
  if (!view.turn) {
    byId("save").hidden = true;
    byId("text").replaceChildren(el("p", {}, describeEnd(view.open)));
    return;
  }
  if (isNewRow) showText(view.fields);
  scrollTo(0, 0);
  const total = Object.keys(questions).length;
  byId("question").textContent = questions[view.question].text;
  byId("which").textContent = total > 1 ? `${view.question}, one of ${total} questions` : view.question;
  choices.show(questions[view.question], view.suggested, view.undone?.outcome ?? view.ticked);
}

function showStatus(status) {
  if (isDisconnected) say(byId("fault"), isLabelLost ? "Not saved. The command is back, so give that label again." : "");
  if (isDisconnected || status.revision !== revision) refreshForecast();
  isDisconnected = isLabelLost = false;
  revision = status.revision;
  say(byId("saved"), `${count(status.done, "row")} saved in ${file}`);
  byId("saved").className = "server ready";
  say(byId("others"), status.others.length ? `with ${status.others.join(", ")}` : "");
  byId("undo").disabled = !status.last;
  if (shown.undone) showMove("Took back", shown.undone);
  else showMove("Last", status.last);
  showCalibration(status);
}

function showFailure(error, action) {
  say(byId("fault"), action === "label" || isLabelLost ? `Not saved. ${error.message}` : error.message);
  if (action !== "poll") byId("fault").scrollIntoView({ block: "nearest" });
  if (!(error instanceof Disconnected)) return;
  say(byId("saved"), "Not connected");
  byId("saved").className = "server down";
  isDisconnected = true;
  isLabelLost ||= action === "label";
}

function showText(fields) {
  const parts = fields.map(([name, text]) => el("div", {}, name && el("h3", { dir: "auto" }, name), el("p", { dir: "auto" }, text)));
  byId("text").replaceChildren(...parts);
  byId("text").scrollTop = 0;
}

function showMove(title, given) {
  const question = questions?.[given?.question];
  if (!question) return byId("last").replaceChildren();
  const label = el("b", { dir: "auto" }, nameOutcome(question, given.outcome));
  byId("last").replaceChildren(`${title}: `, label, " for ", el("q", { dir: "auto" }, given.text));
}

function nameOutcome(question, outcome) {
  if (outcome === null) return "skip";
  if (Array.isArray(outcome)) return outcome.join(", ") || "none of these";
  return question.options.find((option) => option.outcome === outcome)?.name ?? outcome;
}

function describeEnd(open) {
  if (open) return `Others have the last ${count(open, "row")}. If they leave one, it appears here.`;
  return "No rows are left. When the table has grown, run the command again for its new rows.";
}

/* Wiring */

byId("undo").addEventListener("click", () => move("undo"));
byId("skip").addEventListener("click", () => give(null));
byId("picking").addEventListener("change", async () => {
  byId("picking-note").hidden = !byId("picking").checked;
  if (byId("picking").checked) await refreshForecast();
  nextRow();
});
for (const type of ["keydown", "pointerdown", "pointermove", "wheel"]) {
  addEventListener(type, () => (activeAt = performance.now()), { passive: true });
}
addEventListener("pagehide", () => ask("leave").catch(() => {})); // if this is lost, the lease lapses
watchButtons(showStatus);
watchName(nextRow);
setTimeout(poll, POLL_MS);
