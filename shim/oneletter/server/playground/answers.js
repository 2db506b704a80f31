// A reply, drawn as bars.

import { byId, count, el } from "./dom.js";
import { filled, levelWords, optionNames } from "./draft.js";
import { keycap } from "./editor.js";
import { percent, promises, remarks, whoAnswered, whyGate } from "./notes.js";

const TIED_WITHIN = 0.001; // what the percentages cannot tell apart
const LONG_LIST = 10;
const TOP_FEW = 5;
const LEADING_NUMBER = /^\s*[([+-]?\d/;

/** In the order in which they were asked. */
function outcomes(question, answer) {
  if (answer.type === "noul") {
    return [{ key: "yes", name: "Yes", p: answer.noul }, { key: "no", name: "No", p: 1 - answer.noul }];
  }
  if (answer.type === "choice") return optionNames(question).map((key) => ({ key, name: key, p: answer.probabilities[key] }));
  const names = levelNames(levelWords(question));
  return Object.entries(answer.probabilities).map(([key, p]) => ({ key, name: names[key], p }));
}

/** A level's place is shown too, unless the scale has numbers of its own: “2 · 3 stars” would mislead. */
function levelNames(levels) {
  const hasOwnNumbers = levels.some((words) => LEADING_NUMBER.test(words));
  return levels.map((words, place) => {
    if (!filled(words)) return `level ${place}`;
    return hasOwnNumbers ? words : `${place} · ${words}`;
  });
}

/** Each outcome's letter. There are none if the encoder answered, or if pages or orders each had their own. */
function lettersOf({ x_trace: trace = [], x_pages: pages, x_orders: orders }) {
  const options = trace.at(-1)?.options;
  if (!options || pages || orders > 1) return new Map();
  return new Map(Object.entries(options).map(([letters, outcome]) => [outcome, letters]));
}

function bar({ name, p }, letters, isTop) {
  const fill = el("span", { className: "fill" });
  fill.style.width = `${100 * p}%`;
  return el(
    "li",
    { className: isTop ? "bar top-outcome" : "bar" },
    keycap(letters),
    el("span", { className: "outcome", dir: "auto" }, name),
    el("span", { className: "track", ariaHidden: "true" }, fill),
    el("span", { className: "percent", title: String(p) }, percent(p)),
  );
}

function withNone(all, none) {
  if (none === undefined) return all;
  return [...all.map((outcome) => ({ ...outcome, p: outcome.p * (1 - none) })), { name: "None of these", p: none }];
}

function headline(winners) {
  if (winners.length === 1) return winners[0].name;
  return winners.length > 3 ? `A tie between ${winners.length}` : `A tie: ${winners.map(({ name }) => name).join(" = ")}`;
}

/** A long list has its likeliest few first, and the rest folded away. */
function bars(ranked, all, draw) {
  if (all.length <= LONG_LIST) return [el("ul", {}, ...all.map(draw))];
  const rest = ranked.slice(TOP_FEW);
  const summary = el("summary", {}, `${rest.length} more, ${percent(rest.reduce((sum, { p }) => sum + p, 0))} in all`);
  return [el("ul", {}, ...ranked.slice(0, TOP_FEW).map(draw)), el("details", {}, summary, el("ul", {}, ...rest.map(draw)))];
}

function card(question, { reply, ownGates }) {
  const answer = reply.answers[question.id.trim()];
  const letters = lettersOf(answer);
  const own = outcomes(question, answer);
  const all = withNone(own, answer.x_none);
  const ranked = all.toSorted((a, b) => b.p - a.p);
  const winners = ranked.filter(({ p }) => ranked[0].p - p < TIED_WITHIN);
  const average = answer.type === "score" && `The score is an average of the levels: ${answer.score.toFixed(2)}, counted from 0 to ${own.length - 1}.`;
  return el(
    "article",
    { className: "answer", ariaLabel: question.id.trim() },
    el(
      "div",
      { className: "asked" },
      el("h3", { className: "mono" }, question.id.trim()),
      el("p", { className: "wording", dir: "auto" }, question.instructions),
    ),
    el(
      "header",
      {},
      el("strong", { className: "verdict", dir: "auto" }, headline(winners)),
      answer.x_gate && el("span", { className: `gate ${answer.x_gate}` }, answer.x_gate),
    ),
    average && el("p", { className: "average" }, average),
    ...bars(ranked, all, (outcome) => bar(outcome, letters.get(outcome.key), winners.includes(outcome))),
    el("p", { className: "why" }, whyGate(answer, ownGates)),
    el("p", { className: "note" }, [whoAnswered(answer, reply.model), ...remarks(answer), ...promises(answer, ownGates)].join(" ")),
  );
}

/** The Decide button may lie far below the answers, or far above them. */
export function bringIntoView() {
  const { top } = byId("results").getBoundingClientRect();
  const { bottom } = byId("answers").querySelector("ul").getBoundingClientRect();
  if (top < 0 || bottom > innerHeight) byId("results").scrollIntoView({ block: "start" });
}

/** `result` has the questions as they were asked, whether the gates were the user's own, the reply, and the time taken. */
export function showAnswers(result) {
  if (!result) {
    const keys = el("div", { className: "keys" }, ...["A", "B", "C"].map((letter) => keycap(letter)));
    const words = "Each option gets a letter, and the model reads the prompt once. Press Decide to see how likely it finds each letter.";
    byId("answers").replaceChildren(el("div", { className: "empty" }, keys, el("p", {}, words)));
    byId("cost").replaceChildren();
    return;
  }
  const { questions, reply, ms } = result;
  byId("answers").replaceChildren(...questions.map((question) => card(question, result)));
  const time = ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`;
  const { input_tokens: read, output_tokens: written } = reply.usage;
  byId("cost").textContent = `${time} · ${count(read, "token")} in · ${written.toLocaleString("en")} out`;
}
