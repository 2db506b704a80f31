"""The start of a cascade: which policy each question follows, and what the encoder says.

This is done for a block of requests that differ only in their states. A served request is a block of one.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from oneletter.policy.cascade import ReadStage
from oneletter.policy.encoder_queue import BatchingEncoder
from oneletter.policy.encoding import EncodedBlock, Encoding, encode
from oneletter.policy.profile import Profile, QuestionPolicy, question_digest
from oneletter.policy.profile_set import Binding
from oneletter.schemas.reply import Bypass
from oneletter.schemas.request import Options, Question, Request

_STEP_OPTIONS = ("layout", "reread", "reason", "none_of_these")

Followed = list[tuple[Profile, dict[str, QuestionPolicy]]]
"""Each profile, with those of its policies that a request follows, by the ids of their questions."""


class Start(NamedTuple):
    """All that is known of a request before a model reads it."""

    binding: Binding
    followed: Followed
    encodings: dict[str, Encoding]
    """By id, for the questions whose first stage is an encoder."""


async def start_block(
    requests: Sequence[Request], binding: Binding, encoders: Mapping[str, BatchingEncoder]
) -> list[Start]:
    """Return each request's start. `encoders` are by fingerprint."""
    first = requests[0]
    followed = followed_policies(first, binding)

    by_encoder: dict[str, dict[str, QuestionPolicy]] = {}
    for _, policies in followed:
        for name, policy in policies.items():
            if policy.uses_encoder:
                by_encoder.setdefault(binding.profiles.encoder_of(policy), {})[name] = policy

    states = [request.state for request in requests]
    blocks: dict[str, EncodedBlock] = {}
    for fingerprint, policies in by_encoder.items():
        blocks |= await encode(states, policies, encoders[fingerprint], first.x_options.priority)

    starts = []
    for row in range(len(requests)):
        encodings = {name: Encoding(block, row) for name, block in blocks.items()}
        starts.append(Start(binding, followed, encodings))
    return starts


def followed_policies(request: Request, binding: Binding) -> Followed:
    """Find the questions that can be answered just as they were in calibration."""
    digests = {name: question_digest(question) for name, question in request.questions.items()}
    return [(profile, _policies_of(profile, request, binding, digests)) for profile in binding.profiles.profiles]


def why_bypassed(question: Question, request: Request, binding: Binding) -> Bypass:
    """Say why `followed_policies` left this question out."""
    digest = question_digest(question)
    policy = binding.profiles.policies.get(digest)
    if policy is None:
        return "not_calibrated"
    if request.has_images:
        return "images"
    if not binding.applies(binding.profiles.owners[digest], request.x_options):
        return "other_wording"
    if _is_overridden(policy, request.x_options):
        return "other_steps"
    return "other_questions"


def _policies_of(
    profile: Profile, request: Request, binding: Binding, digests: dict[str, str]
) -> dict[str, QuestionPolicy]:
    if request.has_images or not binding.applies(profile, request.x_options):
        return {}
    profiles = binding.profiles
    owned = {name: digest for name, digest in digests.items() if profiles.owners.get(digest) is profile}
    policies = {}
    for name, digest in owned.items():
        if not _is_overridden(profiles.policies[digest], request.x_options):
            policies[name] = profiles.policies[digest]
    if not profile.joint:
        return policies

    # A joint model must be asked the very same questions, once each and in the same order.
    names = {policy.digest: name for name, policy in policies.items()}
    all_known = all(digest in profiles.policies for digest in digests.values())
    if not all_known or not len(names) == len(owned) == len(profile.questions):
        return {}
    in_order = [names[policy.digest] for policy in profile.questions]
    return {name: policies[name] for name in in_order}


def _is_overridden(policy: QuestionPolicy, asked: Options) -> bool:
    """Whether the caller asks for a step that the policy would not always take, or forbids one that it might."""
    if asked.wide:  # a stage reads its own tokens, or none
        return True
    for name in _STEP_OPTIONS:
        wanted = getattr(asked, name)
        if wanted is None:
            continue
        for stage in policy.stages:
            taken = False
            if isinstance(stage, ReadStage):
                taken = getattr(stage.options, name) or False
            if taken != wanted:
                return True
    return False
