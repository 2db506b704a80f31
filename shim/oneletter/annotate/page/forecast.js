import { ask } from "./api.js";
import { byId, el } from "./dom.js";

let pending = null;
let outdated = false;

/** A paragraph of the side panel, on the question of that name. */
export const line = (name, text) => el("p", {}, name && el("b", {}, el("bdi", {}, name), ": "), text);

/** The estimate is worked out beside the labelling, and never holds it up. One request is in flight at a time. */
export function refreshForecast() {
  outdated = true;
  pending ??= catchUp();
  return pending;
}

async function catchUp() {
  while (outdated) {
    outdated = false;
    const found = await ask("forecast").catch((error) => ({ lines: [["", error.message]] }));
    byId("forecast").replaceChildren(...found.lines.map(([name, text]) => line(name, text)));
    byId("picker").hidden = !found.can_pick && !byId("picking").checked;
  }
  pending = null;
}
