"""Keeping the start and the end of a state that is over the context, for a caller who asked for that."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from oneletter.concurrency import all_of
from oneletter.decide.decider import Wrapping
from oneletter.decide.readout.images import has_images
from oneletter.errors import ContextOverflow, EngineError
from oneletter.letters.wording import as_text
from oneletter.wire.reply import Inspection, Reply, Usage
from oneletter.wire.request import Noul, Options, Question, Request

GAP = "\n[...]\n"

# A cut depends on its own question alone. Room goes in steps, so that questions of like length share a cut state.
_STEPS_IN_A_CONTEXT = 64
_SEAM_TOKENS = 16  # the words around a state, and what tokenising it beside them can add
_MOST_CHARACTERS_A_TOKEN = 16
_CHARACTERS_A_COUNT = 30_000  # vLLM refuses to tokenise much more than a context


@dataclass(frozen=True)
class _Part:
    """Some of a request's questions, with as much of the state as they have room for."""

    request: Request
    omitted: int | None = None


class Truncating(Wrapping):
    async def decide(self, request: Request) -> Reply:
        try:
            return await self._inner.decide(request)
        except ContextOverflow:
            parts = request.x_options.truncate and await self._parts(request, await self._inner.inspect(request))
            if not parts:
                raise
        replies = await all_of([partial(self._inner.decide, part.request) for part in parts])
        if len({reply.x_fingerprint for reply in replies}) > 1:
            raise EngineError("the model changed during this request", "ask again")
        answers = {
            name: answer.model_copy(update={"x_omitted_tokens": part.omitted})
            for part, reply in zip(parts, replies, strict=True)
            for name, answer in reply.answers.items()
        }
        usage = sum((reply.usage for reply in replies), Usage())
        return replies[0].model_copy(update={"answers": {n: answers[n] for n in request.questions}, "usage": usage})

    async def inspect(self, request: Request) -> Inspection:
        whole = await self._inner.inspect(request)
        parts = await self._parts(request, whole) if request.x_options.truncate and not whole.fits else []
        if not parts:
            return whole
        seen = [await self._inner.inspect(part.request) for part in parts]
        return whole.model_copy(
            update={
                "fits": all(each.fits for each in seen),
                "input_tokens": sum(each.input_tokens for each in seen),
                "questions": whole.questions | {n: found for each in seen for n, found in each.questions.items()},
            }
        )

    async def _parts(self, request: Request, whole: Inspection) -> Sequence[_Part]:
        """None where cutting cannot help: a question fills the context alone, or a cut might drop an image's place."""
        if whole.max_prompt_tokens is None or has_images(request):
            return []
        step = max(1, whole.max_prompt_tokens // _STEPS_IN_A_CONTEXT)
        rooms: dict[int | None, dict[str, Question]] = {}
        for name, seen in whole.questions.items():
            left = whole.max_prompt_tokens - (seen.tokens - whole.state_tokens) - _SEAM_TOKENS
            if not seen.fits and left < max(step, _SEAM_TOKENS):
                return []
            rooms.setdefault(None if seen.fits else left // step * step, {})[name] = request.questions[name]
        text, parts = as_text(request.state), []
        total = await self._count(request, text)
        for room, questions in rooms.items():
            asked = request.model_copy(update={"questions": questions})
            if room is None:
                parts.append(_Part(asked))
                continue
            start, end = await self._ends(request, text, room)
            kept = await self._count(request, start) + await self._count(request, end)
            parts.append(_Part(asked.model_copy(update={"state": start + GAP + end}), max(1, total - kept)))
        return parts

    async def _ends(self, request: Request, text: str, room: int) -> tuple[str, str]:
        """As many characters from the start as from the end, to within 1% of the most that fit in `room` tokens."""
        fits, too_many = 0, min(len(text), room * _MOST_CHARACTERS_A_TOKEN) // 2
        while too_many - fits > 1 + fits // 100:
            tried = (fits + too_many) // 2
            if await self._count(request, text[:tried] + GAP + text[-tried:]) <= room:
                fits = tried
            else:
                too_many = tried
        return text[:fits], text[len(text) - fits :]

    async def _count(self, request: Request, text: str) -> int:
        # With the options first, a state has no words of ours around it.
        bare = Options(raw=True, layout="options-first", priority=request.x_options.priority)
        count = 0
        for at in range(0, len(text), _CHARACTERS_A_COUNT):
            piece = Request(state=text[at : at + _CHARACTERS_A_COUNT], questions={"q": Noul()}, x_options=bare)
            count += (await self._inner.inspect(piece)).state_tokens
        return count
