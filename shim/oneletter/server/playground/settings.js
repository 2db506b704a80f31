// The fields under "Gates and effort".

import { byId } from "./dom.js";

const STEPS = ["reread", "reason", "none_of_these", "truncate"];

const share = (id) => Number((byId(id).valueAsNumber / 100).toPrecision(12));

/** The request's `x_options`. */
export function chosenOptions() {
  const steps = STEPS.filter((name) => byId(name).checked && !byId(name).disabled);
  const options = Object.fromEntries(steps.map((name) => [name, true]));
  if (byId("own-gates").checked) options.gates = { act: share("act"), confirm: share("confirm") };
  return options;
}

export function settingsAreEdited() {
  const fields = [...byId("settings").querySelectorAll("input")];
  return fields.some((field) => {
    if (field.type === "checkbox") return field.checked !== field.defaultChecked;
    return field.value !== field.defaultValue;
  });
}

/** Set the fields to suit a server. Our own gates would hide a profile's, so they go off when one arrives. */
export function suitServer(card) {
  const ownGates = byId("own-gates");
  const lacksProfile = !card.settings.profile;
  if (ownGates.defaultChecked !== lacksProfile) {
    ownGates.defaultChecked = lacksProfile;
    ownGates.checked = lacksProfile;
  }
  const buildsNoPrompt = ["none", "relayed"].includes(card.read);
  for (const name of STEPS) byId(name).disabled = buildsNoPrompt;
}

export function showGates(hasProfile) {
  const own = byId("own-gates").checked;
  byId("act").disabled = !own;
  byId("confirm").disabled = !own;
  if (own) byId("whose-gates").textContent = "your own gates";
  else byId("whose-gates").textContent = hasProfile ? "the profile's gates" : "no gates";
}
