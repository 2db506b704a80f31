// The request as code that runs when pasted. The key is read from the environment, and never written out.

import { pretty, quote } from "./json.js";

const shellQuote = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function curl(url, body, keyed) {
  return [
    `curl ${shellQuote(url)}`,
    keyed && '-H "Authorization: Bearer $SHIM_API_KEY"',
    "-H 'Content-Type: application/json'",
    `-d ${shellQuote(pretty(body))}`,
  ].filter(Boolean).join(" \\\n  ");
}

export function python(url, body, keyed) {
  const key = keyed ? ', "Authorization": "Bearer " + os.environ["SHIM_API_KEY"]' : "";
  return `import json${keyed ? "\nimport os" : ""}
from urllib.request import Request, urlopen

body = ${pretty(body, "    ", { true: "True", false: "False", null: "None" })}
headers = {"Content-Type": "application/json"${key}}
request = Request(${quote(url)}, json.dumps(body).encode(), headers)
with urlopen(request) as reply:
    print(json.dumps(json.load(reply), indent=2))`;
}

export function javascript(url, body, keyed) {
  const key = keyed ? ", Authorization: `Bearer ${process.env.SHIM_API_KEY}`" : "";
  const laidOut = pretty(body);
  const survives = laidOut === pretty(quote(JSON.parse(body))) && !laidOut.includes('"__proto__"');
  const value = survives
    ? `JSON.stringify(${laidOut})`
    : `${quote(body)}; // as text, since an object would change its numbers or keys`;
  return `const body = ${value}${survives ? ";" : ""}
const reply = await fetch(${quote(url)}, {
  method: "POST",
  headers: { "Content-Type": "application/json"${key} },
  body,
});
if (!reply.ok) throw new Error(await reply.text());
console.log(JSON.stringify(await reply.json(), null, 2));`;
}
