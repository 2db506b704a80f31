import { byId, count, el, say } from "./dom.js";

const SEARCH_FROM = 10;

const plain = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").replaceAll("_", " ").toLowerCase();

/** A question's options: a key for each, and in a long list a search. Tags are ticked, and then saved together. */
export class Choices {
  #search = byId("search");
  #give;
  #question = { options: [] };
  #matches = [];
  #current = -1;
  #suggested = [];
  #ticked = new Set();

  constructor(give) {
    this.#give = give;
    this.#search.addEventListener("input", () => this.#filter());
    byId("save").addEventListener("click", () => this.#saveTags());
  }

  /** `suggested` and `ticked` are outcomes: an option, a list of tags, or null. */
  show(question, suggested, ticked) {
    this.#question = question;
    this.#suggested = [suggested ?? []].flat();
    this.#ticked = new Set(this.#takesTags ? (ticked ?? suggested) : []);
    this.#search.hidden = this.keyed && question.options.length < SEARCH_FROM;
    this.#search.placeholder = this.keyed ? "Press / to search" : "Type to search, then Enter";
    this.#search.value = "";
    this.#filter();
    byId("choices").scrollTop = 0;
    if (this.keyed) this.#search.blur();
    else if (matchMedia("(hover: hover)").matches) this.#search.focus({ preventScroll: true });
  }

  get searching() {
    return document.activeElement === this.#search;
  }

  get typed() {
    return this.searching && this.#search.value !== "";
  }

  /** Whether each option has a key. If not, typing searches. */
  get keyed() {
    return this.#question.options.every((option) => option.key);
  }

  get #takesTags() {
    return this.#question.type === "tags";
  }

  /** Whether the key was one of ours. */
  press(key) {
    if (key === "Enter" && this.#matches[this.#current]) {
      this.#choose(this.#matches[this.#current]);
    } else if (key === "Enter" && this.#takesTags && !this.typed) {
      this.#saveTags();
    } else if ((key === "ArrowDown" || key === "ArrowUp") && this.searching) {
      const step = key === "ArrowUp" ? -1 : 1;
      this.#current = Math.max(0, Math.min(this.#current + step, this.#matches.length - 1));
      this.#draw();
      byId("choices").children[this.#current]?.scrollIntoView({ block: "nearest" });
    } else if (key === "Escape" && this.searching) {
      this.#endSearch();
      this.#search.blur();
    } else if (this.searching || key.length > 1) {
      return false;
    } else if (!this.#search.hidden && (key === "/" || !this.keyed)) {
      this.#search.focus();
      return key === "/"; // any other goes on into the field
    } else {
      const option = this.#withKey(key);
      if (!option) return false;
      this.#choose(option);
    }
    return true;
  }

  /** Put a key that had to wait into the search, as the browser would have. */
  type(key) {
    if (!this.searching) return;
    if (key === "Backspace") this.#search.value = this.#search.value.slice(0, -1);
    else if (key.length === 1) this.#search.value += key;
    else return;
    this.#filter();
  }

  #withKey(key) {
    const { type, options } = this.#question;
    const byPlace = type === "noul" ? options[Number(key) - 1] : undefined;
    return options.find((option) => option.key === key) ?? byPlace;
  }

  /** Under tags, the one option whose outcome is a list is "None of these". */
  #choose({ outcome }) {
    if (!this.#takesTags || Array.isArray(outcome)) return this.#give(outcome);
    if (!this.#ticked.delete(outcome)) this.#ticked.add(outcome);
    this.#endSearch();
  }

  #saveTags() {
    if (this.#ticked.size) this.#give([...this.#ticked]); // a stray Enter must not say that none applies
  }

  #endSearch() {
    this.#search.value = "";
    if (this.keyed) this.#search.blur();
    this.#filter();
  }

  #filter() {
    const query = plain(this.#search.value).trim();
    this.#matches = this.#question.options.filter(({ name, meaning, number }) => hasWords(`${number} ${name} ${meaning}`, query));
    if (query) {
      this.#matches.sort((one, other) => rank(one, query) - rank(other, query));
      this.#current = 0;
    } else if (this.#takesTags) {
      this.#current = -1;
    } else {
      const isSuggested = ({ outcome }) => this.#suggested.includes(outcome);
      if (!this.keyed) this.#matches.sort((one, other) => isSuggested(other) - isSuggested(one));
      this.#current = this.#matches.findIndex(isSuggested);
    }
    this.#draw();
  }

  #draw() {
    const list = byId("choices");
    const focused = [...list.children].indexOf(document.activeElement);
    list.replaceChildren(...this.#matches.map((option, place) => this.#button(option, place)));
    if (this.#takesTags) list.children[focused]?.focus();
    say(byId("none"), this.#matches.length ? "" : "No option has those words.");
    say(byId("ticked"), this.#ticked.size ? `Ticked: ${[...this.#ticked].join(", ")}` : "");
    byId("save").hidden = !this.#takesTags;
    byId("save").disabled = !this.#ticked.size;
    byId("save-what").textContent = `Save ${count(this.#ticked.size, "tag")}`;
  }

  #button(option, place) {
    const button = el(
      "button",
      { className: place === this.#current ? "current" : "", onclick: () => this.#choose(option) },
      option.key && el("kbd", { className: "keycap" }, option.key),
      el("span", {}, el("b", { dir: "auto" }, option.name), option.meaning && el("small", { dir: "auto" }, option.meaning)),
      this.#suggested.includes(option.outcome) && el("em", {}, "suggested ↵"),
    );
    if (this.#takesTags && !Array.isArray(option.outcome)) button.setAttribute("aria-pressed", this.#ticked.has(option.outcome));
    return button;
  }
}

const hasWords = (text, query) => query.split(/\s+/).every((word) => plain(text).includes(word));

/** Lower is a better match. */
function rank({ name, number }, query) {
  if (number === query || plain(name) === query) return 0;
  if (plain(name).startsWith(query)) return 1;
  return hasWords(name, query) ? 2 : 3;
}
