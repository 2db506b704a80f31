// Undo and redo for one draft. Each step keeps a copy of the questions from its other side.

const MAX_STEPS = 200;

export class History {
  #draft;
  #done = [];
  #undone = [];
  #typingIn = null;

  constructor(draft) {
    this.#draft = draft;
  }

  get canUndo() {
    return this.#done.length > 0;
  }

  get canRedo() {
    return this.#undone.length > 0;
  }

  /** What happened last, in words. */
  get latest() {
    if (this.canRedo) return `Undone: ${this.#undone.at(-1).words}`;
    return this.#done.at(-1)?.words ?? "";
  }

  /** Call this before a change. `place` says where in the form it happens. */
  record(words, place) {
    this.#done.push({ words, place, questions: structuredClone(this.#draft.questions) });
    if (this.#done.length > MAX_STEPS) this.#done.shift();
    this.#undone = [];
    this.#typingIn = null;
  }

  /** All that is typed in one field is one step, until the user leaves it. */
  recordTyping(field, words, place) {
    if (field === this.#typingIn) return;
    this.record(words, place);
    this.#typingIn = field;
  }

  endTyping() {
    this.#typingIn = null;
  }

  /** These two return the place of their step. */
  undo() {
    return this.#move(this.#done, this.#undone);
  }

  redo() {
    return this.#move(this.#undone, this.#done);
  }

  #move(from, to) {
    const step = from.pop();
    to.push({ ...step, questions: this.#draft.questions });
    this.#draft.questions = step.questions;
    this.#typingIn = null;
    return step.place;
  }
}
