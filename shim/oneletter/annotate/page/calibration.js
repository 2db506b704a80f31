import { ask } from "./api.js";
import { byId, count, say } from "./dom.js";
import { line } from "./forecast.js";

let watchedRun = null; // the run whose progress this page has shown
let shownRun = null; // the finished run whose result is on the page

export const isCalibrating = () => !byId("running").hidden;

/** Draw the team's latest calibration, from a status of the server's. */
export function showCalibration({ calibration: run, has_labels: hasLabels }) {
  const running = run?.state === "running";
  byId("calibrate").disabled = !hasLabels;
  byId("calibrate").hidden = running;
  byId("running").hidden = !running;
  byId("result").hidden = run?.state !== "done";
  byId("ended").className = run?.state === "failed" ? "notice" : "small";
  say(byId("ended"), ["failed", "stopped"].includes(run?.state) ? run.message : "");
  if (running) showProgress(run);
  if (run?.state === "done") showResult(run);
}

/** The person has gone on labelling, so the result is no longer news. */
export function foldResult() {
  byId("result").open = false;
}

/** `showStatus` takes the server's status after a press. */
export function watchButtons(showStatus) {
  for (const action of ["calibrate", "stop"]) {
    byId(action).addEventListener("click", async (event) => {
      if (event.detail > 1) return; // the second click of two lands on the other button
      if (event.detail) event.currentTarget.blur();
      try {
        showStatus(await ask(action));
      } catch (error) {
        byId("ended").className = "notice";
        say(byId("ended"), error.message);
      }
    });
  }
}

function showProgress({ id, message, share, delay }) {
  watchedRun = id;
  say(byId("step"), message);
  say(byId("stalled"), delay);
  if (share === null) byId("progress").removeAttribute("value");
  else byId("progress").value = share;
}

function showResult(run) {
  const rows = count(run.rows, "row");
  say(byId("result-title"), run.outdated ? `Earlier result, from ${rows}. The labels have changed since.` : `Result, from ${rows}`);
  if (run.id === shownRun) return;
  shownRun = run.id;
  const lines = run.questions.flatMap(([name, texts]) => texts.map((text, place) => line(place ? "" : name, text)));
  byId("result-lines").replaceChildren(...lines, line("", run.message));
  byId("report").href = `report/${run.id}`;
  byId("result").open = run.id === watchedRun || !run.outdated;
}
