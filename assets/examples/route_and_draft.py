"""Route each ticket, and draft a reply on the same vLLM only where the gate says act.

Reads one ticket a line on standard input, and prints one JSON object for each. It needs only the standard library.
"""

import argparse
import json
import os
import re
import sys
import urllib.request
from typing import Any

QUESTION = {
    "type": "choice",
    "instructions": "Which team should take this ticket?",
    "criteria": {
        "billing": "Charges, invoices and refunds",
        "shipping": "Late, lost or damaged parcels",
        "technical": "Bugs and trouble signing in",
    },
}
BRIEF = "You work in the {team} team. Draft a short, polite reply to the customer. Promise no money and no dates."
TIMEOUT_S = 600


def post(url: str, key_variable: str, body: object) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    request.add_unredirected_header("Authorization", f"Bearer {os.environ.get(key_variable, 'none').strip()}")
    # With no proxy: tickets are private.
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=TIMEOUT_S) as reply:
        return json.load(reply)


def draft(ticket: str, team: str, model: str, given: argparse.Namespace) -> str:
    # vLLM's chat route would take <|im_end|> or [INST] in a ticket for the model's own control token.
    plain = re.sub(r"([<\[])(?=\S)", r"\1 ", ticket)
    body = {
        "model": model,
        "messages": [{"role": "system", "content": BRIEF.format(team=team)}, {"role": "user", "content": plain}],
        "max_tokens": given.max_tokens,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    reply = post(f"{given.vllm.rstrip('/')}/v1/chat/completions", "SHIM_VLLM_API_KEY", body)
    return str(reply["choices"][0]["message"]["content"])


def handle(ticket: str, given: argparse.Namespace) -> dict[str, Any]:
    """A ticket that gets no draft, for whatever reason, is for a person."""
    result: dict[str, Any] = {"ticket": ticket, "team": None, "gate": "escalate", "draft": None}
    options = {} if given.calibrated else {"gates": {"act": given.act}}
    body = {"state": ticket, "questions": {"team": QUESTION}, "x_options": options}
    try:
        reply = post(f"{given.endpoint.rstrip('/')}/v1/systemone", "SHIM_API_KEY", body)
        answer = reply["answers"]["team"]
        result |= {"team": answer["choice"], "gate": answer.get("x_gate", "escalate")}
        if result["gate"] == "act":
            result["draft"] = draft(ticket, answer["choice"], reply["model"], given)
    except OSError as error:
        result["error"] = f"{'drafting' if result['team'] else 'routing'} failed: {error}"
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--endpoint", required=True, help="the oneletter server")
    parser.add_argument("--vllm", required=True, help="the root URL of the vLLM behind it")
    parser.add_argument("--act", type=float, default=0.9, help="the probability needed for a draft")
    parser.add_argument("--calibrated", action="store_true", help="take that from the server's profile instead")
    parser.add_argument("--max-tokens", type=int, default=200, help="the longest draft")
    given = parser.parse_args()
    failed = False
    for ticket in filter(None, map(str.strip, sys.stdin)):
        result = handle(ticket, given)
        failed |= "error" in result
        print(json.dumps(result), flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
