// The Prompt tab: each text that the encoder or the model was given for one question.

import { el } from "./dom.js";
import { whoAnswered } from "./notes.js";

const STEP_NAMES = { "options-first": "options first", reread: "reread" };

function figure({ reader, step, part, text }) {
  const who = `${step === "encoder" ? "The encoder" : "The model"}, ${reader}`;
  const caption = el("figcaption", {}, [who, STEP_NAMES[step], part].filter(Boolean).join(" · "));
  if (text === undefined) return el("figure", {}, caption, el("p", { className: "hint" }, "This is too long to show."));
  return el("figure", {}, caption, el("pre", { dir: "auto" }, text));
}

/** What was read for an answer. */
export function readsOf(answer, model) {
  const trace = answer.x_trace ?? [];
  let words = whoAnswered(answer, model);
  const isRelayed = answer.x_steps?.at(-1) !== "encoder" && trace.every(({ step }) => step === "encoder");
  if (isRelayed) words += " Its own server builds its prompt, so that cannot be shown.";
  return { heading: "What was read for", words, figures: trace.map(figure) };
}

/** What can be known of a question's reads before any has run. */
export function readsAhead({ trace, pages }) {
  const byEncoder = trace.filter(({ step }) => step === "encoder").length;
  const words = [
    byEncoder && byEncoder < trace.length && "The model is asked only if the encoder passes the text on.",
    pages && "A final then compares the best options of each page.",
    "After Decide, this shows every read that took place.",
  ];
  return { heading: "What will be read first for", words: words.filter(Boolean).join(" "), figures: trace.map(figure) };
}
