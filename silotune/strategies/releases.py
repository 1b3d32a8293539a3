"""The sites' replies to a round in stages, as one change to the weights."""

from collections.abc import Mapping

import numpy as np

from silotune.privacy.mechanisms.base import RELEASE
from silotune.privacy.secure_sum import WORD
from silotune.protocol.masked import unmask_releases
from silotune.schema.messages import Account, Enrolled
from silotune.schema.run import SiteRound
from silotune.strategies.noisy_sum import Contributor, Strength
from silotune.strategies.stages import StagedTraining
from silotune.training.architecture import Weights
from silotune.training.fitted_a import needs_fitting
from silotune.training.stage_sums import CENTRE, RESPONSE, origin_shapes
from silotune.training.weights import a_matrices, mismatch


def fault_in_release(training: StagedTraining, round_: int, sent: Weights, tensors: Weights) -> str | None:
    """Only shapes and types are checked under a secure sum, where any 64 bits may be right."""
    length, architecture = training.length(round_), training.architecture
    shapes = origin_shapes(architecture) if architecture.head and CENTRE not in training.state else {}
    if needs_fitting(training.spec, architecture, sent):
        shapes = {name: value.shape for name, value in a_matrices(architecture, sent).items()}
    if not training.spec.server.secure_sum:
        return mismatch(tensors, shapes | {RELEASE: (length,)})
    if RELEASE not in tensors or (tensors[RELEASE].shape, tensors[RELEASE].dtype) != ((length + 1,), WORD):
        return "its masked update has the wrong shape or type"
    return mismatch({name: value for name, value in tensors.items() if name != RELEASE}, shapes)


def with_fitted_a(training: StagedTraining, weights: Weights, replies: Mapping[str, Weights]) -> Weights:
    """The weights with the A on which the sites took their gradients. A median of three ignores one wild site."""
    if not needs_fitting(training.spec, training.architecture, weights):
        return weights
    names = a_matrices(training.architecture, weights)
    return weights | {name: np.median([each[name] for each in replies.values()], 0).astype("f") for name in names}


def change_from_releases(
    training: StagedTraining,
    round_: int,
    weights: Weights,
    replies: Mapping[str, Weights],
    sites: Mapping[str, SiteRound],
    members: Mapping[str, Enrolled],
    accounts: Mapping[str, Account | None],
    noise_factor: float,
) -> Weights | None:
    spec, stage = training.spec, training.stage(round_)
    everyone = {
        name: Contributor(
            member.size, member.labels, account.stages.get(stage) if (account := accounts[name]) else None
        )
        for name, member in members.items()
    }
    cohort = {name: everyone[name] if sites[name].steps else Contributor(0, (), None) for name in replies}
    vectors = [tensors[RELEASE] for tensors in replies.values()]
    total = unmask_releases(vectors) if spec.server.secure_sum else sum(vectors, np.zeros(len(vectors[0])))
    # The sites' origins differ only by rounding.
    first = next(iter(replies.values()))
    training.state |= {name: first[name] for name in (CENTRE, RESPONSE) if name in first}
    found, planned = Strength.of(spec, cohort, noise_factor), Strength.of(spec, everyone)
    return training.change(round_, weights, total, found, planned)
