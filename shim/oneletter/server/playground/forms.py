"""Questions as the page's form holds them: those of a file, and those of the served profiles.

Options are in lists, since JavaScript would reorder an object's keys.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from oneletter.errors import UsageError
from oneletter.files import decode, parse_document
from oneletter.prompts.format import as_text
from oneletter.schemas.questions_file import parse_questions
from oneletter.schemas.reply import ProfileQuestion
from oneletter.schemas.request import Choice, NoulCriteria, Question, Score, Text

Form = dict[str, object]


def file_form(path: Path, data: bytes) -> Form:
    notes: list[str] = []
    try:
        document = parse_document(decode(data, path, notes.append), path)
    except UnicodeError:
        raise UsageError(f"{path} is not text", "save it as UTF-8") from None
    questions = parse_questions(document, path, lambda note: notes.append(f"{note}."))
    return {"questions": [_question_form(name, question) for name, question in questions.items()], "notes": notes}


def profile_form(calibrated: Sequence[ProfileQuestion]) -> Form:
    """The questions are grouped by the fields of their states, since a request has one state."""
    by_fields: dict[tuple[str, ...], dict[str, Form]] = {}
    without_wording = []
    for known in calibrated:
        if known.question is None:
            without_wording.append(known.id)
            continue
        forms = by_fields.setdefault(known.state_fields or (), {})
        name = _free_name(known.id, forms)
        forms[name] = _question_form(name, known.question)
    groups = [{"fields": fields, "questions": list(forms.values())} for fields, forms in by_fields.items()]
    return {"groups": groups, "without_wording": without_wording}


def _free_name(wanted: str, taken: dict[str, Form]) -> str:
    """A profile may hold two wordings under one id, which a request cannot."""
    name = wanted
    number = 1
    while name in taken:
        number += 1
        name = f"{wanted}_{number}"
    return name


def _question_form(name: str, question: Question) -> Form:
    """The fields hold only text. So the page sends `json` until they are edited, and the digest stays the same."""
    return {
        "id": name,
        "type": question.type,
        "instructions": _field_text(question.instructions),
        "rows": [(key, _field_text(description)) for key, description in _criteria_rows(question)],
        "json": json.dumps(question.model_dump(exclude_none=True), ensure_ascii=False, separators=(",", ":")),
    }


def _criteria_rows(question: Question) -> list[tuple[str, Text | None]]:
    if isinstance(question, Choice):
        return list(question.criteria.items())
    if isinstance(question, Score):
        return [("", level) for level in question.criteria]
    return list(question.criteria or NoulCriteria())


def _field_text(value: Text | None) -> str:
    if value is None:
        return ""
    return as_text(value)
