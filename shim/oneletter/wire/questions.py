"""A questions file."""

from pathlib import Path

from oneletter.errors import InvalidRequest, UsageError
from oneletter.files import read_document
from oneletter.wire.request import Question, parse_request


def read_questions(path: Path) -> dict[str, Question]:
    """A questions file: the `questions` object of a request. A whole request is taken too."""
    data = read_document(path)
    if isinstance(data, dict) and isinstance(inner := data.get("questions"), dict):
        data = data if isinstance(inner.get("type"), str) else inner
    try:
        return parse_request({"state": "", "questions": data}).questions
    except InvalidRequest as error:
        raise UsageError(f"{path}: {error.message}") from None
