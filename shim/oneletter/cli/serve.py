"""`oneletter serve` and `oneletter ask`."""

import asyncio
import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.progress_bar import ProgressBar
from rich.table import Table

from oneletter.cli.flags import AsJson, Key, flag, stdout, with_settings
from oneletter.decide.factory import DEFAULT_ENDPOINT, Server, job_settings, open_decider
from oneletter.errors import EngineUnreachable, InvalidRequest, UsageError
from oneletter.files import decode
from oneletter.progress import stderr
from oneletter.prompts.answers import top_outcome
from oneletter.schemas.levels import level_words
from oneletter.schemas.questions_file import read_questions
from oneletter.schemas.reply import Answer, Reply, ScoreAnswer
from oneletter.schemas.request import Request, Score, parse_request
from oneletter.schemas.tags import NO_TAG, SEPARATOR, TagSet, by_column
from oneletter.server import run
from oneletter.settings import Settings

_SHOWN_OPTIONS = 10

app = typer.Typer()


@app.command()
@with_settings()
def serve(settings: Settings) -> None:
    """Serve decisions, in front of vLLM or on the embedded engine."""
    run.serve(settings)


@app.command()
@with_settings("vllm", "llama", "model", "profile")
def ask(
    settings: Settings,
    state: Annotated[str, typer.Argument(help="The text to decide about; - reads standard input.")],
    question: Annotated[str | None, typer.Argument(help="A yes/no question, unless options or levels follow.")] = None,
    option: Annotated[list[str] | None, typer.Option("--option", "-o", help="An option: NAME or NAME=MEANING.")] = None,
    level: Annotated[list[str] | None, typer.Option("--level", "-l", help="A level of a score, lowest first.")] = None,
    questions: Annotated[Path | None, flag("FILE", "Questions as JSON or YAML, instead.")] = None,
    endpoint: Annotated[str | None, flag("URL", "The server to ask.")] = None,
    key: Key = None,
    as_json: AsJson = False,
) -> None:
    """Make one decision.

    It asks --endpoint, or runs --vllm, --llama or --model in this process. Given none of them, it asks the server
    on 127.0.0.1:8009, and runs the embedded engine if there is no such server.
    """
    has_inline_question = bool(question or option or level)
    if bool(questions) == has_inline_question:
        raise UsageError(
            'give a question or --questions FILE, such as: oneletter ask "It came smashed" "Is it damaged?"'
        )
    body: dict[str, object] = {"model": settings.model}
    if questions:
        body["questions"] = read_questions(questions)
    else:
        body["questions"] = {"answer": _inline_question(question, option or [], level or [])}
    body["state"] = _read_state(state)
    try:
        request = parse_request(body)
    except InvalidRequest as error:
        raise UsageError(error.message) from None
    try:
        request.to_json()
    except ValueError:  # Python keeps an argument's undecodable bytes as halves of surrogate pairs
        raise UsageError("the question is not text", "give it in UTF-8") from None

    reply = asyncio.run(_decide(request, settings, endpoint, key))
    if as_json:
        print(reply.to_json().decode())
        return
    for name, asked in by_column(request.questions).items():
        if isinstance(asked, TagSet):
            _print_tags(name, asked, reply)
        else:
            _print_answer(name, reply.answers[name])


def _read_state(argument: str) -> str:
    data = sys.stdin.buffer.read() if argument == "-" else os.fsencode(argument)
    try:
        return decode(data, "The state")
    except UnicodeError:
        raise UsageError("the state is not text", "save it as UTF-8") from None


def _inline_question(instructions: str | None, options: list[str], levels: list[str]) -> dict[str, object]:
    if options and levels:
        raise UsageError("a question has options or levels, not both")
    if levels:
        return {"type": "score", "instructions": instructions, "criteria": levels}
    if not options:
        return {"type": "noul", "instructions": instructions}
    criteria: dict[str, str | None] = {}
    for option in options:
        name, _, meaning = option.partition("=")
        if name in criteria:
            raise UsageError("two options have the same name")
        criteria[name] = meaning or None
    return {"type": "choice", "instructions": instructions, "criteria": criteria}


async def _decide(request: Request, settings: Settings, endpoint: str | None, key: str | None) -> Reply:
    if endpoint:
        if settings.engine_url or settings.profile:
            stderr.print("--vllm, --llama and --profile are not used: the server at --endpoint answers with its own.")
        return await _decide_with(Server(endpoint, key), request)
    if settings.engine_url or settings.model or settings.profile or settings.backends:
        return await _decide_with(job_settings(settings), request)
    try:
        return await _decide_with(Server(DEFAULT_ENDPOINT, key), request)
    except EngineUnreachable:
        stderr.print(f"No server at {DEFAULT_ENDPOINT}, so the embedded engine will answer.")
    return await _decide_with(job_settings(settings), request)


async def _decide_with(target: Server | Settings, request: Request) -> Reply:
    async with open_decider(target) as decider:
        return await decider.decide(request)


def _print_tags(column: str, tags: TagSet, reply: Reply) -> None:
    stdout.print(f"{column}: {SEPARATOR.join(reply.tags(column)) or NO_TAG}", style="bold")
    answers = {name: reply.answers[question_id] for name, question_id in tags.ids.items()}
    for reason in dict.fromkeys(answer.x_uncertified for answer in answers.values() if answer.x_uncertified):
        stdout.print(f"Not certified: {reason}.")
    table = Table(box=None, show_header=False)
    for name, answer in sorted(answers.items(), key=lambda item: -item[1].probabilities["yes"]):
        probability = answer.probabilities["yes"]
        table.add_row(name, f"{probability:.3f}", _bar(probability), answer.x_gate)
    stdout.print(table)


def _bar(probability: float) -> ProgressBar:
    return ProgressBar(total=1, completed=probability, width=30, finished_style="bar.complete")


def _print_answer(name: str, answer: Answer) -> None:
    probabilities = answer.probabilities
    if isinstance(answer, ScoreAnswer):
        words = level_words(Score(criteria=list(answer.legend.values())))
        headline = f"{name}: {words[top_outcome(probabilities)]} (score {answer.score:.2f}, counted from 0)"
        rows = [(words[level], probabilities[level]) for level in probabilities]
    else:
        headline = f"{name}: {top_outcome(probabilities)}"
        rows = sorted(probabilities.items(), key=lambda row: row[1], reverse=True)[:_SHOWN_OPTIONS]
    if answer.x_gate:
        headline += f" ({answer.x_gate})"

    stdout.print(headline, style="bold")
    if answer.x_uncertified:
        stdout.print(f"Not certified: {answer.x_uncertified}.")
    table = Table(box=None, show_header=False)
    for outcome, probability in rows:
        table.add_row(outcome, f"{probability:.3f}", _bar(probability))
    stdout.print(table)
