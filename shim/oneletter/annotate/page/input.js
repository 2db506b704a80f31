import { byId } from "./dom.js";
import { isNaming } from "./name.js";

const SETTLE_MS = 350; // longer than the gap in a double click, and too short to read a row in
const ACTIVATED_BY = { Enter: "button, a, summary", " ": "button, summary, [type=checkbox]" };
const NAMED_KEYS = ["Enter", "Backspace", "Escape", "ArrowUp", "ArrowDown", "ArrowLeft", "ArrowRight"];

/**
 * Keys and clicks around a save. A key waits its turn, so a fast typist loses none.
 * A click is dropped, since the row that it would label has not been seen.
 */
export class Input {
  busy = false;
  #waiting = [];
  #settledAt = 0;
  #press;
  #choices;

  /** `press` takes a key, and says whether it was one of ours. */
  constructor(press, choices) {
    this.#press = press;
    this.#choices = choices;
    addEventListener("keydown", (event) => this.#onKey(event));
    byId("work").addEventListener("click", (event) => this.#onClick(event), { capture: true });
  }

  /** Hold keys and clicks until `save` has ended. If it gives false, the keys were meant for a row that never came. */
  async during(save) {
    this.busy = true;
    if (!(await save())) this.#waiting = [];
    this.busy = false;
    while (this.#waiting.length && !this.busy) {
      const event = this.#waiting.shift();
      if (!this.#press(this.#keyOf(event))) this.#choices.type(event.key);
    }
  }

  /** A label or an undo has just changed what is under the pointer. */
  settle() {
    this.#settledAt = performance.now() + SETTLE_MS;
  }

  #onClick(event) {
    const button = event.target.closest("button");
    if (!button) return;
    const byPointer = event.detail > 0;
    if (byPointer) button.blur(); // after a click, Enter must not press it again
    if (this.busy || (byPointer && performance.now() < this.#settledAt)) event.stopPropagation();
  }

  #onKey(event) {
    const activatesFocus = event.key in ACTIVATED_BY && event.target.matches(ACTIVATED_BY[event.key]);
    const isOurKind = event.key.length === 1 || NAMED_KEYS.includes(event.key);
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
    if (activatesFocus || !isOurKind || isNaming()) return;
    if (event.repeat && !["ArrowUp", "ArrowDown"].includes(event.key)) return; // a held key labels one row
    if (this.busy) this.#waiting.push(event);
    if (this.busy || this.#press(this.#keyOf(event))) event.preventDefault();
  }

  /** On a keyboard for another script, a key goes by the letter or digit that it has on a Latin one. */
  #keyOf(event) {
    if (event.key.length > 1 || this.#choices.searching) return event.key;
    const key = event.key.toLowerCase();
    if (/^[a-z\d/]$/.test(key)) return key;
    return event.code.match(/^(?:Key|Digit)(.)$/)?.[1].toLowerCase() ?? key;
  }
}
