// The server's side of the page: whether it is ready, what it runs, its profile and its key.

import { byId, el, say } from "./dom.js";
import { loadProfile, NO_PROFILE } from "./loading.js";

const POLL_MS = 500;
const SLOW_MS = 2500; // the server may itself wait two seconds for a probe

function summary({ model, limits, settings }) {
  const context = limits.context_tokens && `${limits.context_tokens.toLocaleString("en")}-token context`;
  return [model, context, settings.profile && "with a profile"].filter(Boolean).join(" · ");
}

function showStatus(kind, words) {
  byId("server").className = `server ${kind}`;
  say(byId("server"), words);
}

export class Connection {
  #api;
  #changed;
  #timer;
  #checks = 0;
  #seen = "";
  #wasDown = false;
  /** The latest body of /health from a server that was ready. */
  card = null;
  profile = NO_PROFILE;
  /** Whether the server has a key, be it given yet or not. */
  keyed = false;

  /** `changed` is called when a request might now get another reply. */
  constructor(api, changed) {
    this.#api = api;
    this.#changed = changed;
    document.addEventListener("visibilitychange", () => document.hidden || this.check());
    byId("model").onchange = () => this.check();
    byId("unlock").onsubmit = (event) => {
      event.preventDefault();
      this.#unlock();
    };
  }

  /** Show how the server is, and go on asking while the page is in view. Says whether it wants a key. */
  async check() {
    this.#checks += 1;
    const number = this.#checks;
    this.#schedule(() => showStatus("waiting", "Waiting for the server…"), SLOW_MS);
    const found = await this.#look();
    if (number === this.#checks) {
      this.#schedule(() => document.hidden || this.check(), POLL_MS);
      this.#take(found);
    }
    return found.locked;
  }

  #schedule(action, delay) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(action, delay);
  }

  /** A profile may come, change or go while the page is open. */
  async #look() {
    const model = byId("model").value;
    const health = await this.#api.health(model);
    const hash = health.card?.settings.profile;
    if (!health.card || hash === this.profile.hash) return { ...health, profile: this.profile };
    if (!hash) return { ...health, profile: NO_PROFILE };
    try {
      return { ...health, profile: await loadProfile(this.#api, model) };
    } catch (error) {
      return { problem: error.message, locked: false, profile: this.profile };
    }
  }

  #take({ card, problem, locked, profile }) {
    say(byId("outage"), problem);
    if (problem) showStatus("down", "Not ready");
    else showStatus("ready", card ? summary(card) : "Ready");
    if (this.#wasDown && !problem) say(byId("error"));
    this.#wasDown = Boolean(problem);

    if (locked && byId("unlock").hidden) {
      byId("unlock").hidden = false;
      byId("key").focus();
      this.keyed = true;
    }
    if (card) {
      byId("unlock").hidden = true;
      if (!this.card) listModels(card);
      this.card = card;
    }
    this.profile = profile;

    const seen = JSON.stringify([locked, card?.model, card?.fingerprint, card?.settings, card?.limits]);
    if (seen === this.#seen) return;
    this.#seen = seen;
    this.#changed();
  }

  async #unlock() {
    this.#api.key = byId("key").value.trim();
    if (await this.check()) {
      this.#api.key = "";
      say(byId("key-error"), "That is not this server's key. It is the value of SHIM_API_KEY where the server runs.");
      byId("key").select();
      return;
    }
    byId("unlock").hidden = true;
    byId("key").value = "";
    say(byId("key-error"));
    say(byId("error"));
    byId(byId("state").value ? "decide" : "state").focus();
  }
}

function listModels(card) {
  const others = card.other_models.map((value) => el("option", { value }, value));
  byId("model").append(el("option", { value: "" }, card.model), ...others);
  byId("models").hidden = !others.length;
}
