// The question cards. Each field writes straight into the draft; adding or removing anything draws the cards again.

import { byId, count, el, say } from "./dom.js";
import { filled, isBlank, isCalibrated, newQuestion, newRow, restore, TYPES } from "./draft.js";
import { History } from "./history.js";
import { parsePaste } from "./paste.js";

const ROW_NOUNS = { choice: "option", score: "level" };
const FIRST_FIELDS = { choice: "name", score: "text" };
const ALPHABET = "ABCDEFGHIJKLMNOPQRSTUVWXYZ";

export class Editor {
  #draft;
  #changed;
  #fields = [];
  #standings = new Map(); // for each question, the line that says whether the profile covers it
  #histories = new WeakMap();

  constructor(changed) {
    this.#changed = changed;
    byId("state").oninput = ({ target }) => (this.#draft.state = target.value);
    byId("is-json").oninput = ({ target }) => {
      this.#draft.isJson = target.checked;
      byId("state").classList.toggle("mono", target.checked);
    };
    byId("undo").onclick = () => this.#travel("undo");
    byId("redo").onclick = () => this.#travel("redo");
    document.addEventListener("keydown", (event) => this.#onShortcut(event));
    for (const [type, name] of Object.entries(TYPES)) {
      const properties = { type: "button", ariaLabel: `Add a question: ${name}`, onclick: () => this.#add(type) };
      byId("add").append(el("button", properties, `+ ${name}`));
    }
  }

  show(draft) {
    this.#draft = draft;
    if (!this.#histories.has(draft)) this.#histories.set(draft, new History(draft));
    byId("state").value = draft.state;
    byId("state").ariaInvalid = null;
    byId("state").classList.toggle("mono", draft.isJson);
    byId("is-json").checked = draft.isJson;
    this.#draw();
  }

  /** Mark the field that a DraftError is about, and go to it. */
  blame({ owner, key }) {
    const field = this.#find(owner, key);
    if (!field) return;
    field.ariaInvalid = "true";
    field.focus();
  }

  /** Say which questions the profile has, and which ones an edit has taken out of it. */
  markCalibrated(profile) {
    for (const [question, line] of this.#standings) {
      const calibrated = isCalibrated(question, profile);
      const edited = !calibrated && profile.questions.has(question.loaded?.json);
      const [words, restoreButton] = line.children;
      say(words, edited ? "Edited: this is another question now, and the profile does not cover it." : "Calibrated");
      line.hidden = !calibrated && !edited;
      line.classList.toggle("edited", edited);
      restoreButton.hidden = !edited;
    }
  }

  get #history() {
    return this.#histories.get(this.#draft);
  }

  /** A field's place in the form. It outlasts an undo, which replaces the questions with copies. */
  #place(owner, key) {
    return this.#fields.findIndex((field) => field.owner === owner && field.key === key);
  }

  #find(owner, key) {
    return this.#fields[this.#place(owner, key)]?.node;
  }

  #draw() {
    this.#fields = [{ owner: this.#draft, key: "state", node: byId("state") }];
    this.#standings.clear();
    byId("questions").replaceChildren(...this.#draft.questions.map((question, index) => this.#card(question, index)));
    this.#drawHistory();
  }

  #drawHistory() {
    const { canUndo, canRedo, latest } = this.#history;
    byId("undoable").hidden = !canUndo && !canRedo;
    byId("undo").disabled = !canUndo;
    byId("redo").disabled = !canRedo;
    say(byId("done"), latest);
  }

  /** The focus goes to a field nearby, since whatever had it is gone. */
  #redraw(owner, key) {
    this.#draw();
    (this.#find(owner, key) ?? byId("add").firstChild).focus();
    this.#changed();
  }

  /** `way` is "undo" or "redo". The focus stays on a button that was pressed, so that it can be pressed again. */
  #travel(way) {
    if (byId(way).disabled) return;
    const wasPressed = document.activeElement === byId(way);
    const place = this.#history[way]();
    this.#draw();
    const { node } = this.#fields[place] ?? this.#fields.at(-1);
    if (wasPressed && !byId(way).disabled) node.scrollIntoView({ block: "nearest" });
    else node.focus();
    this.#changed();
  }

  /** Fields outside the cards keep the browser's own undo. */
  #onShortcut(event) {
    const { key, target, shiftKey, ctrlKey, metaKey, altKey } = event;
    const isOtherField = target.matches("input, textarea") && !byId("questions").contains(target);
    if (!(ctrlKey || metaKey) || altKey || isOtherField) return;
    const way = { z: shiftKey ? "redo" : "undo", y: ctrlKey && "redo" }[key.toLowerCase()];
    if (!way) return;
    event.preventDefault();
    this.#travel(way);
  }

  #add(type) {
    const { questions } = this.#draft;
    let number = questions.length + 1;
    while (questions.some(({ id }) => id === `question_${number}`)) number += 1;
    this.#history.record("Added a question.", this.#fields.length);
    questions.push(newQuestion(`question_${number}`, type));
    this.#redraw(questions.at(-1), "instructions");
  }

  #field(tag, owner, key, properties, ...children) {
    const oninput = () => {
      this.#history.recordTyping(node, `Typed in “${node.ariaLabel}”.`, this.#place(owner, key));
      owner[key] = node.value;
      this.#drawHistory();
    };
    const node = el(tag, { oninput, onblur: () => this.#history.endTyping(), ...properties }, ...children);
    node.value = owner[key];
    this.#fields.push({ owner, key, node });
    return node;
  }

  #text(owner, key, properties) {
    return this.#field("textarea", owner, key, { rows: 1, dir: "auto", ...properties });
  }

  /** The buttons that move an item of a list, and remove it. `key` is the item's first field. */
  #tools(list, index, name, key, removable) {
    const item = list[index];
    const record = (verb) => {
      const called = filled(item[key]) ? `“${item[key].trim()}”` : name;
      this.#history.record(`${verb} ${called}.`, this.#place(item, key));
    };
    const button = (action, label, sign, act) => {
      // After the first click of two, the next item's button lies under the pointer.
      const onclick = ({ detail }) => detail > 1 || act();
      const node = el("button", { type: "button", className: `tool ${action}`, ariaLabel: label, title: label, onclick }, sign);
      this.#fields.push({ owner: item, key: action, node });
      return node;
    };
    const mover = (way, sign, to) => {
      const node = button(way, `Move ${name} ${way}`, sign, () => {
        record("Moved");
        [list[index], list[to]] = [list[to], item];
        this.#redraw(item, to === 0 || to === list.length - 1 ? key : way);
      });
      return Object.assign(node, { disabled: !list[to] });
    };
    const remove = () => {
      record("Removed");
      list.splice(index, 1);
      this.#redraw(list[index] ?? list.at(-1), key);
    };
    const buttons = [mover("up", "↑", index - 1), mover("down", "↓", index + 1)];
    return el("span", { className: "item-tools" }, ...buttons, removable && button("remove", `Remove ${name}`, "×", remove));
  }

  /** A table becomes rows. So do several lines, unless they are plainly part of one description. */
  #paste(event, type, rows, index, key) {
    const { isTable, rows: pasted } = parsePaste(event.clipboardData.getData("text/plain"), type);
    const { value, selectionStart, selectionEnd } = event.target;
    const replacesField = !filled(value) || selectionEnd - selectionStart === value.length;
    const replacesRow = replacesField && (key === FIRST_FIELDS[type] || !filled(rows[index].name));
    const isList = pasted.length > 1 && (key === "name" || replacesRow);
    if (!isTable && !isList) return;
    event.preventDefault();

    this.#history.record(`Pasted ${count(pasted.length, ROW_NOUNS[type])}.`, this.#place(rows[index], key));
    const start = replacesRow ? index : index + 1;
    let end = index + 1;
    while (rows[end] && isBlank(rows[end])) end += 1;
    rows.splice(start, end - start, ...pasted);
    if (rows.length < 2) rows.push(newRow());
    this.#redraw(pasted.at(-1), FIRST_FIELDS[type]);
  }

  #card(question, index) {
    const types = Object.entries(TYPES).map(([value, name]) => el("option", { value }, name));
    const retype = ({ target }) => {
      this.#history.record("Changed a question's type.", this.#place(question, "type"));
      question.type = target.value;
      this.#redraw(question, "type");
    };
    return el(
      "div",
      { className: "card question", role: "group", ariaLabel: `Question ${index + 1}` },
      this.#standing(question),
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

  #standing(question) {
    const onclick = () => {
      this.#history.record(`Restored “${question.id.trim()}”.`, this.#place(question, "instructions"));
      restore(question);
      this.#redraw(question, "instructions");
    };
    const restoreButton = el("button", { type: "button", onclick }, "Restore");
    const line = el("p", { className: "standing", hidden: true }, el("span", { role: "status" }), restoreButton);
    this.#standings.set(question, line);
    return line;
  }

  #sides(rows) {
    const side = (row, index) => {
      const word = index ? "No" : "Yes";
      const text = this.#text(row, "text", { ariaLabel: `What ${word} means`, placeholder: `${word} means… (optional)` });
      return el("div", { className: "row" }, keycap(ALPHABET[index]), text);
    };
    return el("div", { className: "sides" }, ...rows.map(side));
  }

  #rows(type, rows) {
    const noun = ROW_NOUNS[type];
    const first = FIRST_FIELDS[type];
    // A longer list is read in pages, each of which has letters of its own.
    const letters = rows.length <= ALPHABET.length ? ALPHABET : "";
    const line = (row, index) => {
      const name = `${noun} ${type === "choice" ? index + 1 : index}`;
      const paste = (key) => (event) => this.#paste(event, type, rows, index, key);
      return el(
        "div",
        { className: "row" },
        keycap(letters[index]),
        type === "choice"
          ? this.#field("input", row, "name", { className: "name", ariaLabel: `Name of ${name}`, placeholder: "Option", onpaste: paste("name") })
          : el("span", { className: "level", ariaHidden: "true" }, String(index)),
        this.#text(row, "text", { ariaLabel: `Meaning of ${name}`, placeholder: hint(type, index), onpaste: paste("text") }),
        this.#tools(rows, index, name, first, rows.length > 2),
      );
    };
    const onclick = () => {
      this.#history.record(`Added ${type === "choice" ? "an option" : "a level"}.`, this.#place(rows.at(-1), first));
      rows.push(newRow());
      this.#redraw(rows.at(-1), first);
    };
    const more = el("button", { type: "button", className: "more", onclick }, `+ Add ${noun}`);
    return el("div", {}, ...rows.map(line), more, el("span", { className: "aside" }, "or paste a list or two columns into a row"));
  }
}

function hint(type, index) {
  if (type === "choice") return "What it means (optional)";
  return index ? "The next level up" : "The lowest level";
}

export const keycap = (letters = "·") => el("span", { className: "keycap", ariaHidden: "true" }, letters);
