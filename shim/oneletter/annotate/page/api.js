import { byId } from "./dom.js";
import { labellerName } from "./name.js";

const TAB = crypto.getRandomValues(new Uint32Array(4)).join("-");
const MOVE_TIMEOUT_MS = 30_000;

/** The command did not answer, or does not know this page's key. Either may mend while the page is open. */
export class Disconnected extends Error {}

/** Post one of the routes of `AnnotationApi`. */
export async function ask(action, details = {}) {
  const key = location.hash.slice(1); // a fragment is never sent, so it stays out of logs
  const response = await fetch(action, {
    method: "POST",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: JSON.stringify({ name: labellerName(), tab: TAB, picking: byId("picking").checked, ...details }),
    keepalive: action === "leave",
    signal: action === "forecast" ? null : AbortSignal.timeout(MOVE_TIMEOUT_MS), // a forecast may download the encoder
  }).catch(() => {
    throw new Disconnected("The command is not answering. Run it again, and it goes on from the last label that was saved.");
  });
  if (response.status === 401) throw new Disconnected("Open the whole address that the command printed, with the key after #. Each run has a new key.");
  const data = await response.json().catch(() => ({ error: "The command failed; its terminal says why." }));
  if (!response.ok) throw new Error(data.error);
  return data;
}
