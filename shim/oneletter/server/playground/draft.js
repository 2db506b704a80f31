// A draft is what the form holds. This turns it into a request, or says which field is in the way.

import { object, quote } from "./json.js";

export const TYPES = { choice: "Choice", noul: "Yes / no", score: "Score" };

export class DraftError extends Error {
  /** The field at fault is `owner[key]`. */
  constructor(message, owner, key) {
    super(message);
    Object.assign(this, { owner, key });
  }
}

export const newRow = (name = "", text = "") => ({ name, text });

/** It has rows for every type, so that trying another type loses nothing. */
export function newQuestion(id, type, instructions = "", rows = []) {
  const all = { choice: [newRow(), newRow()], noul: [newRow("true"), newRow("false")], score: [newRow(), newRow()] };
  return { id, type, instructions, rows: rows.length ? { ...all, [type]: rows } : all };
}

const filled = (text) => text.trim() !== "";

function checkNames(owners, key, what) {
  const seen = new Set();
  for (const owner of owners) {
    const name = owner[key].trim();
    if (!name) throw new DraftError(`Each ${what} needs a name.`, owner, key);
    if (seen.has(name)) throw new DraftError(`Each ${what} needs its own name: “${name}” is used twice.`, owner, key);
    seen.add(name);
  }
}

const CRITERIA = {
  noul(rows) {
    const sides = rows.filter((row) => filled(row.text));
    return sides.length ? object(sides.map((row) => [row.name, quote(row.text)])) : null;
  },
  choice(rows, id) {
    const options = rows.filter((row) => filled(row.name + row.text));
    if (!options.length) throw new DraftError(`Give “${id}” some options to choose from.`, rows[0], "name");
    checkNames(options, "name", `option of “${id}”`);
    return object(options.map((row) => [row.name.trim(), quote(filled(row.text) ? row.text : null)]));
  },
  score(rows, id) {
    // Leaving out an empty level in the middle would renumber those after it.
    const levels = rows.slice(0, Math.max(0, rows.findLastIndex((row) => filled(row.text))) + 1);
    const gap = levels.findIndex((row) => !filled(row.text));
    if (gap >= 0) throw new DraftError(`Describe level ${gap} of “${id}”.`, rows[gap], "text");
    return quote(levels.map((row) => row.text));
  },
};

function questionJson(question) {
  const { type, instructions } = question;
  const id = question.id.trim();
  const criteria = CRITERIA[type](question.rows[type], id);
  if (!criteria && !filled(instructions)) throw new DraftError(`Write what “${id}” asks.`, question, "instructions");
  const members = [
    ["type", quote(type)],
    ["instructions", filled(instructions) && quote(instructions)],
    ["criteria", criteria],
  ];
  return [id, object(members.filter(([, json]) => json))];
}

export function questionsJson({ questions }) {
  if (!questions.length) throw new DraftError("Add a question.");
  checkNames(questions, "id", "question");
  return object(questions.map(questionJson));
}

function stateJson(draft) {
  if (!filled(draft.state)) throw new DraftError("Type a state: the text to decide about.", draft, "state");
  if (!draft.isJson) return quote(draft.state);
  try {
    JSON.parse(draft.state);
  } catch (error) {
    throw new DraftError(`The state is not valid JSON. Mend it, or send it as text. (${error.message})`, draft, "state");
  }
  return draft.state;
}

/** The body of POST /v1/systemone. */
export function requestJson(draft, { model, options }) {
  const members = [["state", stateJson(draft)], ["questions", questionsJson(draft)]];
  const { act, confirm } = options.gates ?? {};
  if (options.gates && !(confirm >= 0 && confirm <= act && act <= 1)) {
    throw new DraftError("The gates must be from 0 to 100%, and “confirm” must not be above “act”.");
  }
  if (model) members.unshift(["model", quote(model)]);
  if (Object.keys(options).length) members.push(["x_options", quote(options)]);
  return object(members);
}
