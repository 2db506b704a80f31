// Questions that the server reads for us: those of a file, and those of its profile.

import { ApiError } from "./api.js";
import { loadedQuestion } from "./draft.js";
import { object, pretty, quote } from "./json.js";

const MAX_BYTES = 256 << 10; // as in __init__.py

/** `questions` has the JSON of each calibrated question. */
export const NO_PROFILE = { hash: undefined, drafts: [], questions: new Set() };

/** The server reads the file, so that it means here what it means to the commands. */
export async function loadQuestions(api, file) {
  if (file.size > MAX_BYTES) throw new ApiError(`${file.name} is over ${MAX_BYTES >> 10} KiB, too large to edit here.`);
  const bytes = new Uint8Array(await file.arrayBuffer());
  const body = quote({ name: file.name, data_base64: btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join("")) });
  const { questions, notes } = await api.call("playground/questions", { body });
  return { questions: questions.map(loadedQuestion), notes: notes.join(" ") };
}

export async function loadProfile(api, model) {
  const form = await api.call(`playground/profile?${new URLSearchParams({ model })}`);
  const questions = new Set(form.groups.flatMap((group) => group.questions.map(({ json }) => json)));
  const drafts = form.groups.map((group) => calibratedDraft(group, form.groups.length > 1));
  let note = "";
  if (form.without_wording.length) {
    note = `The profile is too old to hold the wording of ${form.without_wording.join(", ")}. Load the questions file that it was calibrated with.`;
  }
  return { hash: form.profile, drafts, questions, note };
}

/** A profile holds no row's text, so the state is left to fill in. */
function calibratedDraft({ fields, questions }, isOneOfSeveral) {
  const draft = { title: "Calibrated questions", state: "", isJson: false, questions: questions.map(loadedQuestion) };
  if (!fields.length) return draft;
  if (isOneOfSeveral) draft.title += `: ${fields.join(", ")}`;
  return { ...draft, state: pretty(object(fields.map((field) => [field, quote("")]))), isJson: true };
}
