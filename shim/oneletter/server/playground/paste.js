// Pasted text as options or levels: a list with one item a line, or cells from a spreadsheet.

import { filled, newRow } from "./draft.js";

// A spreadsheet puts quotes around a cell that has a line break, a tab or a quote. The last group is what ends the cell.
const CELL = /(?:"([^"]*(?:""[^"]*)*)"|([^\t\n]*))(\t|\n|$)/g;
const MARKS = { choice: /^([-*•]|\d+[.)])\s+/, score: /^[-*•]\s+/ }; // a level's number is part of its meaning
const MARK_AND_TAB = /^[ \t]*([-*•·◦▪\uf0a7\uf0b7]|\d+[.)])\t/; // as a word processor copies a list
const NAME_AND_MEANING = /^(.+?):(?:\s+(.*))?$/s;
const HEADER = [/^(name|option|label|category|class|level|score)s?$/i, /^(meaning|description|definition)s?$/i];

/** The tab after a list's bullet or number does not start a column. */
function withoutTabbedMarks(text, type) {
  const lines = text.split("\n");
  if (!lines.filter(filled).every((line) => MARK_AND_TAB.test(line))) return text;
  const numberOnly = (_, mark) => (type === "score" && /\d/.test(mark) ? `${mark} ` : "");
  return lines.map((line) => line.replace(MARK_AND_TAB, numberOnly)).join("\n");
}

/** The lines that are not blank, each as its cells. */
function cellsOf(text) {
  const lines = [[]];
  for (const [, quoted, bare, end] of text.replace(/\r\n?/g, "\n").matchAll(CELL)) {
    lines.at(-1).push((quoted?.replaceAll('""', '"') ?? bare).trim());
    if (end !== "\t") lines.push([]);
  }
  return lines.filter((cells) => cells.some(filled));
}

/** Tabs that only indent a line do not make a table. */
const hasColumns = (lines) => lines.some((cells) => cells.filter(filled).length > 1);

function tableRows(lines, type) {
  const start = Math.min(...lines.map((cells) => cells.findIndex(filled)));
  const table = lines.map((cells) => cells.slice(start));
  if (table.length > 1 && HEADER.every((heading, column) => heading.test(table[0][column]))) table.shift();
  return table.map(([first, ...others]) => {
    const rest = others.filter(filled).join("; ");
    if (type === "choice") return newRow(first.replaceAll("\n", " "), rest); // a name's field cannot show a line break
    return newRow("", [first, rest].filter(filled).join(": "));
  });
}

function listRows(lines, type) {
  let items = lines.map((cells) => cells.find(filled));
  if (items.every((item) => MARKS[type].test(item))) items = items.map((item) => item.replace(MARKS[type], ""));
  if (type === "score") return items.map((item) => newRow("", item));
  return items.map((item) => {
    const [, name = item, meaning = ""] = item.match(NAME_AND_MEANING) ?? [];
    return newRow(name.trim(), meaning);
  });
}

export function parsePaste(text, type) {
  const lines = cellsOf(withoutTabbedMarks(text, type));
  const isTable = hasColumns(lines);
  return { isTable, rows: isTable ? tableRows(lines, type) : listRows(lines, type) };
}
