"""Parts of profiles, for tests that do not calibrate."""

from oneletter.policy.cascade import ReadStage
from oneletter.policy.profile import Certificate, QuestionPolicy, instructions_digest, question_digest
from oneletter.schemas.reply import Bound, DriftBaseline
from oneletter.schemas.request import Options


def make_certificate(act, max_error=0.1, rows=200):
    """A certificate for traffic that was never unsure."""
    return Certificate(
        act=act,
        bound=Bound(max_error=max_error, confidence=0.95, rows=rows),
        acted=rows,
        wrong=0,
        usual=DriftBaseline(rows=rows, unsure_below=0, unsure=0, unfamiliar=0),
        suspends=True,
    )


def make_policy(name, question, *stages, act=0.7, **fields):
    """A certified policy. With no stages, it has one plain read."""
    return QuestionPolicy(
        id=name,
        digest=question_digest(question),
        instructions=instructions_digest(question),
        question=question,
        outcomes=question.outcomes,
        confirm=0.5,
        certificate=make_certificate(act, max_error=0.05),
        stages=stages or [ReadStage(step="read", options=Options(raw=True))],
        **fields,
    )
