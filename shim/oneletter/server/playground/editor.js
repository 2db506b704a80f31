// The question cards. Each field writes straight into the draft; adding or removing anything draws the cards again.

import { byId, count, el } from "./dom.js";
import { filled, newQuestion, newRow, rowsOf, TYPES } from "./draft.js";

const ROW_NOUNS = { choice: "option", score: "level" };

export class Editor {
  #draft;
  #changed;
  #fields = [];
  #undoable = new Map(); // for each draft, what can be taken back, latest last

  constructor(changed) {
    this.#changed = changed;
    byId("state").oninput = ({ target }) => (this.#draft.state = target.value);
    byId("is-json").oninput = ({ target }) => {
      this.#draft.isJson = target.checked;
      byId("state").classList.toggle("mono", target.checked);
    };
    byId("undo").onclick = () => this.#redraw(...this.#undoable.get(this.#draft).pop().undo());
    for (const [type, name] of Object.entries(TYPES)) {
      const properties = { type: "button", ariaLabel: `Add a question: ${name}`, onclick: () => this.#add(type) };
      byId("add").append(el("button", properties, `+ ${name}`));
    }
  }

  show(draft) {
    this.#draft = draft;
    if (!this.#undoable.has(draft)) this.#undoable.set(draft, []);
    byId("state").value = draft.state;
    byId("state").ariaInvalid = null;
    byId("state").classList.toggle("mono", Boolean(draft.isJson));
    byId("is-json").checked = Boolean(draft.isJson);
    this.#draw();
  }

  /** Mark the field that a DraftError is about, and go to it. */
  blame({ owner, key }) {
    const field = this.#find(owner, key);
    if (!field) return;
    field.ariaInvalid = "true";
    field.focus();
  }

  #find(owner, key) {
    return this.#fields.find((each) => each.owner === owner && each.key === key)?.node;
  }

  #draw() {
    this.#fields = [{ owner: this.#draft, key: "state", node: byId("state") }];
    byId("questions").replaceChildren(...this.#draft.questions.map((each, index) => this.#card(each, index)));
    const latest = this.#undoable.get(this.#draft).at(-1);
    byId("undoable").hidden = !latest;
    byId("done").textContent = latest?.done ?? "";
  }

  /** The focus goes to a field nearby, since whatever had it is gone. */
  #redraw(owner, key) {
    this.#draw();
    (this.#find(owner, key) ?? byId("add").firstChild).focus();
    this.#changed();
  }

  #add(type) {
    const { questions } = this.#draft;
    let number = questions.length + 1;
    while (questions.some(({ id }) => id === `question_${number}`)) number += 1;
    questions.push(newQuestion(`question_${number}`, type));
    this.#redraw(questions.at(-1), "instructions");
  }

  #field(tag, owner, key, properties, ...children) {
    const node = el(tag, { oninput: () => (owner[key] = node.value), ...properties }, ...children);
    node.value = owner[key];
    this.#fields.push({ owner, key, node });
    return node;
  }

  #text(owner, key, properties) {
    return this.#field("textarea", owner, key, { rows: 1, dir: "auto", ...properties });
  }

  /** `undo` gives the field to go to. */
  #remember(done, undo) {
    this.#undoable.get(this.#draft).push({ done, undo });
  }

  /** The buttons that move an item of a list, and remove it. `key` is the item's first field. */
  #tools(list, index, name, key, removable) {
    const item = list[index];
    const button = (action, label, sign, act) => {
      // After the first click of two, the next item's button lies under the pointer.
      const onclick = ({ detail }) => detail > 1 || act();
      const node = el("button", { type: "button", className: `tool ${action}`, ariaLabel: label, title: label, onclick }, sign);
      this.#fields.push({ owner: item, key: action, node });
      return node;
    };
    const mover = (way, sign, to) => {
      const node = button(way, `Move ${name} ${way}`, sign, () => {
        [list[index], list[to]] = [list[to], item];
        this.#redraw(item, to === 0 || to === list.length - 1 ? key : way);
      });
      return Object.assign(node, { disabled: !list[to] });
    };
    const remove = () => {
      list.splice(index, 1);
      this.#remember(`Removed ${filled(item[key]) ? `“${item[key].trim()}”` : name}.`, () => {
        list.splice(index, 0, item);
        return [item, key];
      });
      this.#redraw(list[index] ?? list.at(-1), key);
    };
    const buttons = [mover("up", "↑", index - 1), mover("down", "↓", index + 1)];
    return el("span", { className: "item-tools" }, ...buttons, removable && button("remove", `Remove ${name}`, "×", remove));
  }

  /** Several lines become as many rows, unless they are plainly part of one description. */
  #paste(event, type, rows, index, key) {
    const pasted = rowsOf(event.clipboardData.getData("text/plain"), type);
    const { value, selectionStart, selectionEnd } = event.target;
    const replacesAll = !filled(value) || selectionEnd - selectionStart === value.length;
    const describes = key === "text" && (!replacesAll || (type === "choice" && filled(rows[index].name)));
    if (pasted.length < 2 || describes) return;
    event.preventDefault();
    const start = replacesAll ? index : index + 1;
    let end = index + 1;
    while (rows[end] && !filled(rows[end].name + rows[end].text)) end += 1;
    const replaced = rows.slice(start, end);
    const first = type === "choice" ? "name" : "text";
    rows.splice(start, replaced.length, ...pasted);
    this.#remember(`Pasted ${count(pasted.length, ROW_NOUNS[type])}.`, () => {
      const gone = new Set(pasted);
      rows.splice(0, rows.length, ...rows.filter((row) => !gone.has(row)));
      rows.splice(start, 0, ...replaced);
      return [rows[index], first];
    });
    this.#redraw(pasted.at(-1), first);
  }

  #card(question, index) {
    const types = Object.entries(TYPES).map(([value, name]) => el("option", { value }, name));
    const retype = ({ target }) => {
      question.type = target.value;
      this.#redraw(question, "type");
    };
    return el(
      "div",
      { className: "card question", role: "group", ariaLabel: `Question ${index + 1}` },
      el(
        "div",
        { className: "question-top" },
        this.#field("input", question, "id", { className: "id mono", ariaLabel: "Name", placeholder: "name" }),
        this.#text(question, "instructions", { className: "asks", ariaLabel: "Question", placeholder: "What do you want to know?" }),
        this.#field("select", question, "type", { ariaLabel: "Type", oninput: retype }, ...types),
        this.#tools(this.#draft.questions, index, "this question", "id", true),
      ),
      question.type === "noul" ? this.#sides(question.rows.noul) : this.#rows(question.type, question.rows[question.type]),
    );
  }

  #sides(rows) {
    const side = (row, index) => {
      const word = index ? "No" : "Yes";
      const text = this.#text(row, "text", { ariaLabel: `What ${word} means`, placeholder: `${word} means… (optional)` });
      return el("div", { className: "row" }, keycap(letter(index)), text);
    };
    return el("div", { className: "sides" }, ...rows.map(side));
  }

  #rows(type, rows) {
    const noun = ROW_NOUNS[type];
    const first = type === "choice" ? "name" : "text";
    const line = (row, index) => {
      const name = `${noun} ${type === "choice" ? index + 1 : index}`;
      const paste = (key) => (event) => this.#paste(event, type, rows, index, key);
      const hint = type === "choice" ? "What it means (optional)" : index ? "The next level up" : "The lowest level";
      return el(
        "div",
        { className: "row" },
        keycap(letter(index)),
        type === "choice"
          ? this.#field("input", row, "name", { className: "name", ariaLabel: `Name of ${name}`, placeholder: "Option", onpaste: paste("name") })
          : el("span", { className: "level", ariaHidden: "true" }, String(index)),
        this.#text(row, "text", { ariaLabel: `Meaning of ${name}`, placeholder: hint, onpaste: paste("text") }),
        this.#tools(rows, index, name, first, rows.length > 2),
      );
    };
    const onclick = () => {
      rows.push(newRow());
      this.#redraw(rows.at(-1), first);
    };
    const more = el("button", { type: "button", className: "more", onclick }, `+ Add ${noun}`);
    return el("div", {}, ...rows.map(line), more, el("span", { className: "aside" }, "or paste a list into a row"));
  }
}

// Past Z, the labels depend on the model's tokenizer.
const letter = (index) => (index < 26 ? String.fromCharCode(65 + index) : "·");

export const keycap = (letters) => el("span", { className: "keycap", ariaHidden: "true" }, letters);
