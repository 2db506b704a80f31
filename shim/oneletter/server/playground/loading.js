// A questions file as a draft. The server reads it, so that it means here what it means to the commands.

import { ApiError } from "./api.js";
import { newQuestion, newRow } from "./draft.js";
import { quote } from "./json.js";

const MAX_BYTES = 256 << 10; // as in loading.py

export async function loadQuestions(api, file) {
  if (file.size > MAX_BYTES) throw new ApiError(`${file.name} is over ${MAX_BYTES >> 10} KiB, too large to edit here.`);
  const bytes = new Uint8Array(await file.arrayBuffer());
  const body = quote({ name: file.name, data_base64: btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join("")) });
  const { questions, notes } = await api.call("playground/questions", { body });
  const draftOf = ({ id, type, instructions, rows }) => {
    const typed = rows.map(([name, text]) => newRow(name, text));
    return newQuestion(id, type, instructions, typed.length === 1 ? [...typed, newRow()] : typed);
  };
  return { questions: questions.map(draftOf), notes: notes.join(" ") };
}
