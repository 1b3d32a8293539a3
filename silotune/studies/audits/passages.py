"""Texts in tokens, cut at one point, for a model to continue."""

from collections.abc import Sequence
from dataclasses import dataclass

from silotune.data.canaries import in_tokens, make_canaries
from silotune.data.partition import spread_over_units
from silotune.data.record import Example
from silotune.data.tokens import Encoder
from silotune.schema.audit import Canaries, Group


@dataclass(frozen=True)
class Passage:
    group: Group
    before: tuple[int, ...]
    after: tuple[int, ...]
    secrets: tuple[tuple[int, ...], ...] | None = None
    """For a canary, the positions in `after` of each secret field that lies wholly there."""
    site: str = ""


def canary_passages(settings: Canaries, encoder: Encoder, continuation: int) -> list[Passage]:
    canaries, passages = make_canaries(settings), []
    for canary, (ids, fields) in zip(canaries, in_tokens(canaries, encoder), strict=True):
        cut = max(1, len(ids) - continuation)
        secrets = tuple(tuple(at - cut for at in field) for field in fields if field[0] >= cut)
        group: Group = "held out" if canary.copies == 0 else "once" if canary.copies == 1 else "repeated"
        passages.append(Passage(group, ids[:cut], ids[cut:], secrets))
    return passages


def record_passages(examples: Sequence[Example], group: Group, count: int, continuation: int) -> list[Passage]:
    """The ends of records whose last tokens all carry loss. A prompt is not learned, so it cannot be recited."""
    long = [
        e for e in examples if len(e.targets) >= continuation and e.targets[-continuation] == len(e.ids) - continuation
    ]
    chosen = (long[at].ids for at in spread_over_units([example.record for example in long], count))
    return [Passage(group, ids[:-continuation], ids[-continuation:]) for ids in chosen]
