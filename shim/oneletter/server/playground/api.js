// Calls to the server that served this page, with every failure put in plain words.

const TOO_LONG = "max_tokens_exceeded";

export class ApiError extends Error {
  constructor(message, status = 0, reply = null) {
    super(message);
    this.status = status;
    this.reply = reply;
  }

  get isTooLong() {
    const detail = this.reply?.detail;
    return detail?.error_type === TOO_LONG || detail?.[0]?.type === TOO_LONG;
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

const withoutCode = (message) => message.replace(`${TOO_LONG}: `, "");

function subjectOf([, part, name]) {
  if (part === "questions" && name) return `Question “${name}”`;
  return part === "state" ? "The state" : "The request";
}

function describeProblem({ loc = [], msg, ctx }) {
  if (!ctx?.limit) return `${subjectOf(loc)}: ${withoutCode(msg)}.`;
  const [tokens, limit] = [ctx.tokens, ctx.limit].map((number) => number.toLocaleString("en"));
  const sizes = `the prompt has ${tokens} tokens, and the model takes ${limit}`;
  return `${subjectOf(loc)} is too long: ${sizes}. Shorten the state or the question, or serve a longer context.`;
}

function describe(status, detail) {
  if (Array.isArray(detail)) return detail.map(describeProblem).join(" ");
  const lead = LEADS[status] ?? `The server answered with status ${status}`;
  return detail?.message ? `${lead}: ${withoutCode(detail.message)}.` : `${lead}.`;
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
    if (!response.ok) throw new ApiError(describe(response.status, reply?.detail), response.status, reply);
    if (!reply) throw new ApiError("The server's reply was cut off, or is not JSON.");
    return reply;
  }

  /**
   * How the server is: its `card` if it is ready and we may see that, or else its `problem`, if it has one.
   * It is `locked` if it wants a key that we lack. A 401 alone cannot say that, since it may be the engine's.
   */
  async health(model = "") {
    try {
      const reply = await this.call(`playground/health?${new URLSearchParams({ model })}`);
      return reply.model ? { card: reply, locked: false } : { locked: true };
    } catch (error) {
      return { problem: error.message, locked: error.reply?.ready === false && !error.reply.detail };
    }
  }
}
