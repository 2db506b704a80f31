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

export const filled = (text) => text.trim() !== "";
export const isBlank = (row) => !filled(row.name + row.text);

/** What a question's fields say. Its id and its blank rows are no part of that. */
const wordingOf = ({ type, instructions, rows }) => quote([type, instructions, rows[type].filter((row) => !isBlank(row))]);

/**
 * A question from a file or a profile. A profile knows a question by its exact JSON, which the fields may not be able
 * to hold: a description may be an object, or a name may end in a space. So that JSON is sent until a field is edited.
 */
export function loadedQuestion({ id, type, instructions, rows, json }) {
  const typed = rows.map(([name, text]) => newRow(name, text));
  const question = newQuestion(id, type, instructions, typed.length === 1 ? [...typed, newRow()] : typed);
  const loaded = { json, names: rows.map(([name]) => name), fields: structuredClone({ type, instructions, rows: question.rows }) };
  return { ...question, loaded };
}

const isAsLoaded = (question) => Boolean(question.loaded) && wordingOf(question) === wordingOf(question.loaded.fields);

export function restore(question) {
  Object.assign(question, structuredClone(question.loaded.fields));
}

/** A choice's options, as the request names them. */
export function optionNames(question) {
  if (isAsLoaded(question)) return question.loaded.names;
  return question.rows.choice.map((row) => row.name.trim()).filter(Boolean);
}

/** The words of a score's levels, at the places that the request gives them. */
export function levelWords(question) {
  const { rows } = isAsLoaded(question) ? question.loaded.fields : question;
  return rows.score.map((row) => row.text);
}

function checkNames(owners, key, what) {
  const seen = new Set();
  for (const owner of owners) {
    const name = owner[key].trim();
    if (!name) throw new DraftError(`Each ${what} needs a name.`, owner, key);
    if (seen.has(name)) throw new DraftError(`Each ${what} needs its own name: “${name}” is used twice.`, owner, key);
    seen.add(name);
  }
}

function checkCount(owners, most, subject, nouns, key) {
  if (!(owners.length > most)) return;
  const [has, takes, over] = [owners.length, most, owners.length - most].map((number) => number.toLocaleString("en"));
  throw new DraftError(`${subject} ${has} ${nouns}, and this server takes ${takes}. Remove ${over}.`, owners[most], key);
}

const needsSecond = (message, rows, key) => new DraftError(message, rows.find((row) => !filled(row[key])) ?? rows[0], key);

const CRITERIA = {
  noul(rows) {
    const sides = rows.filter((row) => filled(row.text));
    return sides.length ? object(sides.map((row) => [row.name, quote(row.text)])) : null;
  },
  choice(rows, id, limits) {
    const options = rows.filter((row) => !isBlank(row));
    if (!options.length) throw new DraftError(`Give “${id}” some options to choose from.`, rows[0], "name");
    if (options.length === 1) throw needsSecond(`Give “${id}” a second option: with one, it wins whatever the state says.`, rows, "name");
    checkCount(options, limits.options, `“${id}” has`, "options", "name");
    checkNames(options, "name", `option of “${id}”`);
    return object(options.map((row) => [row.name.trim(), quote(filled(row.text) ? row.text : null)]));
  },
  score(rows, id, limits) {
    // Leaving out an empty level in the middle would renumber those after it.
    const levels = rows.slice(0, Math.max(0, rows.findLastIndex((row) => filled(row.text))) + 1);
    const gap = levels.findIndex((row) => !filled(row.text));
    if (gap >= 0) throw new DraftError(`Describe level ${gap} of “${id}”.`, rows[gap], "text");
    if (levels.length === 1) throw needsSecond(`Give “${id}” a second level: a scale needs two ends.`, rows, "text");
    checkCount(levels, limits.levels, `“${id}” has`, "levels", "text");
    return quote(levels.map((row) => row.text));
  },
};

function questionJson(question, limits = {}) {
  if (isAsLoaded(question)) return question.loaded.json;
  const { type, instructions } = question;
  const id = question.id.trim();
  const criteria = CRITERIA[type](question.rows[type], id, limits);
  if (!criteria && !filled(instructions)) throw new DraftError(`Write what “${id}” asks.`, question, "instructions");
  const members = [
    ["type", quote(type)],
    ["instructions", filled(instructions) && quote(instructions)],
    ["criteria", criteria],
  ];
  return object(members.filter(([, json]) => json));
}

export function isCalibrated(question, profile) {
  try {
    return profile.questions.has(questionJson(question));
  } catch (error) {
    if (!(error instanceof DraftError)) throw error;
    return false;
  }
}

export function questionsJson({ questions }, limits = {}) {
  if (!questions.length) throw new DraftError("Add a question.");
  checkCount(questions, limits.questions, "There are", "questions", "id");
  checkNames(questions, "id", "question");
  return object(questions.map((question) => [question.id.trim(), questionJson(question, limits)]));
}

function stateJson(draft) {
  if (!filled(draft.state)) throw new DraftError("Type a state: the text to decide about.", draft, "state");
  if (!draft.isJson) return quote(draft.state);
  try {
    JSON.parse(draft.state);
  } catch (error) {
    throw new DraftError(`The state is not valid JSON. Mend it, or send it as text. (${error.message})`, draft, "state");
  }
  if (!'{["'.includes(draft.state.trim()[0])) {
    throw new DraftError("A state in JSON is an object, an array or a quoted string. Send this one as text.", draft, "state");
  }
  return draft.state;
}

/** The body of POST /v1/systemone. */
export function requestJson(draft, { model, options, limits }) {
  const members = [["state", stateJson(draft)], ["questions", questionsJson(draft, limits)]];
  const { act, confirm } = options.gates ?? {};
  if (options.gates && !(confirm >= 0 && confirm <= act && act <= 1)) {
    throw new DraftError("The gates must be from 0 to 100%, and “confirm” must not be above “act”.");
  }
  if (model) members.unshift(["model", quote(model)]);
  if (Object.keys(options).length) members.push(["x_options", quote(options)]);
  return object(members);
}
