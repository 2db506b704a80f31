// Calls to the server that served this page, with every failure put in plain words.

export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

const LEADS = {
  400: "That cannot be used",
  403: "The server refused",
  413: "That is too much text",
  429: "The server is busy",
  502: "The model's engine failed",
  503: "The server is not ready",
};

function describeProblem({ loc = [], msg, ctx }) {
  const [, part, name] = loc;
  const subject = part === "questions" && name ? `Question “${name}”` : part === "state" ? "The state" : "The request";
  if (!ctx?.limit) return `${subject}: ${msg}.`;
  const [tokens, limit] = [ctx.tokens, ctx.limit].map((number) => number.toLocaleString("en"));
  return `${subject} is too long: the prompt has ${tokens} tokens, and the model takes ${limit}.`;
}

function describe(status, detail) {
  if (Array.isArray(detail)) return detail.map(describeProblem).join(" ");
  const lead = LEADS[status] ?? `The server answered with status ${status}`;
  return detail?.message ? `${lead}: ${detail.message}.` : `${lead}.`;
}

export class Api {
  key = "";
  // Relative to the page, so that it also works under a proxy's path.
  url = (path) => new URL(path, document.baseURI).href;

  async call(path, { body, signal } = {}) {
    const headers = body ? { "Content-Type": "application/json" } : {};
    // A header is bytes, and the server compares the key as UTF-8.
    if (this.key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(this.key))}`;
    let response, reply;
    try {
      response = await fetch(this.url(path), { method: body ? "POST" : "GET", headers, body, signal });
      reply = await response.json().catch(() => null);
    } catch {
      signal?.throwIfAborted();
      throw new ApiError("The server cannot be reached. Check that it is still running.");
    }
    signal?.throwIfAborted();
    if (!response.ok) throw new ApiError(describe(response.status, reply?.detail), response.status);
    if (!reply) throw new ApiError("The server's reply was cut off, or is not JSON.");
    return reply;
  }

  /** Whether the server wants a key that we lack. A 401 alone cannot say, since it may be the engine's, passed on. */
  async isLocked() {
    const refuses = (...call) => this.call(...call).then(() => false, ({ status }) => status === 401);
    // An empty request never reaches an engine.
    return (await refuses("v1/models")) && refuses("inspect", { body: "{}" });
  }
}
