"""Checking that prompts fit the model's context before any of them is read, so that a refusal costs no read."""

from pydantic_core import to_json

from oneletter.decide.protocol import Decider
from oneletter.errors import ContextOverflow
from oneletter.schemas.reply import ModelStatus
from oneletter.schemas.request import Request

# Upper bounds on the tokens that our own words and a chat template take.
_TOKENS_AROUND_PROMPT = 1500
_TOKENS_AROUND_OPTION = 8
_TOKENS_A_BYTE = 2  # a byte is at most one token, but we measure compact JSON, and a prompt's JSON has spaces


async def check_all_fit(model: Decider, requests: list[Request]) -> None:
    """Raise what the model would raise for any of these requests, without running it."""
    status = await model.describe(requests[0].model)
    if status.read == "relayed":  # its own server does the counting, and cannot be asked ahead
        return
    for request in requests:
        if _plainly_fits(request, status):
            continue
        inspection = await model.inspect(request)
        limit = inspection.max_prompt_tokens
        for name, question in inspection.questions.items():
            if question.fits or not limit:
                continue
            if inspection.state_tokens > limit:
                raise ContextOverflow(("state",), question.tokens, limit, exact=False)
            raise ContextOverflow(("questions", name), question.tokens, limit)


def _plainly_fits(request: Request, status: ModelStatus) -> bool:
    """A quick upper bound on the longest prompt, so that most requests need no count of tokens."""
    questions = request.questions.values()
    outcomes = max(len(question.outcomes) for question in questions)
    size = len(to_json(request.state)) + max(len(to_json(question)) for question in questions)
    most_tokens = _TOKENS_A_BYTE * size + _TOKENS_AROUND_PROMPT + _TOKENS_AROUND_OPTION * outcomes
    return outcomes <= status.limits.options and most_tokens < (status.limits.context_tokens or 0)
