// A reply, drawn as bars.

import { byId, count, el } from "./dom.js";
import { keycap } from "./editor.js";

const GATES = {
  act: "Sure enough to act on",
  confirm: "Suggest it, and let a person confirm",
  escalate: "Too unsure: hand it to a person",
};
const LOW_LABEL_MASS = 0.5;

/** Rounding must not turn a doubt into certainty. */
function percent(probability) {
  if (probability > 0 && probability < 0.001) return "<0.1%";
  if (probability < 1 && probability > 0.999) return ">99.9%";
  return `${(100 * probability).toFixed(1)}%`;
}

/** In the order in which they were asked. */
function outcomes(question, answer) {
  if (answer.type === "noul") {
    return [{ key: "yes", name: "Yes", p: answer.noul }, { key: "no", name: "No", p: 1 - answer.noul }];
  }
  const named =
    answer.type === "score"
      ? Object.entries(answer.legend).map(([level, text]) => [level, `${level} · ${text}`])
      : question.rows.choice.map((row) => row.name.trim()).filter(Boolean).map((name) => [name, name]);
  return named.map(([key, name]) => ({ key, name, p: answer.probabilities[key] }));
}

function bar({ name, p }, letters, isTop) {
  const fill = el("span", { className: "fill" });
  fill.style.width = `${100 * p}%`;
  return el(
    "li",
    { className: isTop ? "bar top-outcome" : "bar" },
    keycap(letters ?? "·"),
    el("span", { className: "outcome", dir: "auto" }, name),
    el("span", { className: "track", ariaHidden: "true" }, fill),
    el("span", { className: "percent", title: String(p) }, percent(p)),
  );
}

function notes(answer) {
  const { x_bound: bound, x_gate: gate, x_label_mass: mass } = answer;
  const proof = bound
    ? `certified: at most ${percent(bound.max_error)} of “act” answers are wrong, with ${percent(bound.confidence)} confidence`
    : "not certified";
  return [
    gate ? `${GATES[gate]} (${proof}).` : "No gate: the server has no profile for this question.",
    answer.x_none !== undefined && `None of these: ${percent(answer.x_none)}.`,
    answer.x_orders > 1 && `Read in ${answer.x_orders} orders.`,
    answer.x_reason && (answer.x_reason === "deadline" ? "Reasoning ran out of time." : "Answered after reasoning."),
    mass < LOW_LABEL_MASS && `The model gave the option letters only ${percent(mass)} in all, so trust this less.`,
  ].filter(Boolean).join(" ");
}

function card(question, answer, labels) {
  const all = outcomes(question, answer);
  const likeliest = all.reduce((best, each) => (each.p > best.p ? each : best));
  const top = all.find(({ key }) => key === answer.choice) ?? likeliest;
  const verdict = answer.type === "score" ? `${answer.score.toFixed(2)} of ${all.length - 1}` : top.name;
  return el(
    "article",
    { className: "answer", ariaLabel: question.id.trim() },
    el(
      "header",
      {},
      el("h3", { className: "mono" }, question.id.trim()),
      el("strong", { className: "verdict", dir: "auto" }, verdict),
      answer.x_gate && el("span", { className: `gate ${answer.x_gate}` }, answer.x_gate),
    ),
    el("ul", {}, ...all.map((each) => bar(each, labels?.[each.key], each === top))),
    el("p", { className: "note" }, notes(answer)),
  );
}

/** `result` has the questions as they were asked, the reply, its inspection if there is one, and the time taken. */
export function showAnswers(result) {
  if (!result) {
    const keys = el("div", { className: "keys" }, ...["A", "B", "C"].map(keycap));
    const words = "Each option gets a letter, and the model reads the prompt once. Press Decide to see how likely it finds each letter.";
    byId("answers").replaceChildren(el("div", { className: "empty" }, keys, el("p", {}, words)));
    byId("cost").replaceChildren();
    return;
  }
  const { questions, reply, inspection, ms } = result;
  const cards = questions.map((question) => {
    const id = question.id.trim();
    return card(question, reply.answers[id], inspection?.questions[id].labels);
  });
  byId("answers").replaceChildren(...cards);
  const time = ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`;
  const { input_tokens: read, output_tokens: written } = reply.usage;
  byId("cost").textContent = `${time} · ${count(read, "token")} in · ${written.toLocaleString("en")} out`;
}
