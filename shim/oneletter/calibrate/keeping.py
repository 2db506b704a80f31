"""A calibration replaces the questions that it was asked about, and leaves a profile's others as they were."""

from collections.abc import Mapping

from oneletter.decide.gates.profile import Calibrated, Profile, question_digest
from oneletter.wire.request import Question


def other_questions(earlier: Profile, questions: Mapping[str, Question]) -> list[Calibrated]:
    return _others(earlier, {name: question_digest(question) for name, question in questions.items()})


def _others(earlier: Profile, digests: Mapping[str, str]) -> list[Calibrated]:
    return [each for each in earlier.questions if each.id not in digests and each.digest not in digests.values()]


def with_earlier(profile: Profile, earlier: Profile | None) -> tuple[Profile, list[Calibrated], list[Calibrated]]:
    """The profile to write, the earlier questions that it keeps, and those that cannot stand beside the new ones."""
    others = _others(earlier, {each.id: each.digest for each in profile.questions}) if earlier else []
    if not earlier or not others:
        return profile, [], []
    same_model = not earlier.joint and not profile.joint and earlier.suits(profile.fingerprint, profile.traits)
    takes_model = profile.stands_alone and not earlier.joint
    same_encoder = not (profile.encoder and earlier.encoder) or (
        profile.encoder.fingerprint == earlier.encoder.fingerprint
    )

    def stands(each: Calibrated) -> bool:
        encoded = each.stages[0].step == "encoder"
        return not profile.joint and (same_encoder or not encoded) and (same_model or takes_model or not each.reads)

    kept = list(filter(stands, others))
    changes: dict[str, object] = {"questions": (*profile.questions, *kept)}
    if any(each.stages[0].step == "encoder" for each in kept):
        changes["encoder"] = profile.encoder or earlier.encoder
    if takes_model and any(each.reads for each in kept):
        changes |= {"model": earlier.model, "fingerprint": earlier.fingerprint, "traits": earlier.traits}
    return profile.model_copy(update=changes), kept, [each for each in others if not stands(each)]
