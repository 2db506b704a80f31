import { byId } from "./dom.js";

// A cookie, since the port differs from run to run and the browser's other storage goes by the port.
const COOKIE = "oneletter_labeller";
const YEAR_S = 365 * 24 * 3600;
const dialog = byId("naming");

let name = decodeURIComponent(document.cookie.match(`(?:^|; )${COOKIE}=([^;]*)`)?.[1] ?? "");

export const labellerName = () => name;

export const isNaming = () => dialog.open;

/** Ask who is labelling, unless this browser remembers. `onName` is called now or then, and after each change. */
export function watchName(onName) {
  function accept() {
    byId("who").textContent = name;
    byId("rename").hidden = false;
    onName();
  }

  dialog.querySelector("form").addEventListener("submit", (event) => {
    event.preventDefault();
    name = byId("name").value.trim();
    document.cookie = `${COOKIE}=${encodeURIComponent(name)}; max-age=${YEAR_S}; samesite=strict`;
    dialog.close();
    document.activeElement.blur(); // or Enter would open the dialog again
    accept();
  });
  dialog.addEventListener("close", () => name || open());
  byId("rename").addEventListener("click", open);
  if (name) accept();
  else open();
}

function open() {
  byId("name").value = name;
  dialog.showModal();
  byId("name").select();
}
