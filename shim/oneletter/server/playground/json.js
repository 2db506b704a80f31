// JSON is handled as text here. JavaScript's objects would move options named "2" and "1", and round long ids.

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s{}[\],:"]+/g;

export const quote = JSON.stringify;
export const object = (members) => `{${members.map(([name, json]) => `${quote(name)}:${json}`).join(",")}}`;

/** Valid JSON, laid out one member a line. `words` respells true, false and null for another language. */
export function pretty(json, indent = "  ", words = {}) {
  let depth = 0;
  const newline = () => `\n${indent.repeat(depth)}`;
  const spell = (token) => {
    if (token[0] === '"') return quote(JSON.parse(token));
    if (token === ",") return `,${newline()}`;
    if (token === ":") return ": ";
    if (token === "{" || token === "[") {
      depth += 1;
      return token + newline();
    }
    if (token === "}" || token === "]") {
      depth -= 1;
      return newline() + token;
    }
    return words[token] ?? token.replace(/\s/g, "");
  };
  return json.match(TOKEN).map(spell).join("");
}
