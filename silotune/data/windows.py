"""A long text as overlapping windows, each of which the model can read."""

from collections.abc import Iterator, Sequence

_SHARPNESS = 4.0


def sharpness(range_: Sequence[float] | None) -> float:
    """A text's logit is `log(mean(exp(sharpness * logit))) / sharpness` over its windows, so near their largest."""
    return _SHARPNESS * 2 / (range_[1] - range_[0]) if range_ else _SHARPNESS


def overlap(max_length: int) -> int:
    """Tokens that a window shares with the next, so that a sentence is whole in one of them."""
    return max_length // 8


def windows(length: int, content: Sequence[int], max_length: int) -> Iterator[tuple[list[int], range]]:
    """For an encoding of `length` tokens, each window's positions, and the part of `content` that it is judged on.

    `content` are the adjacent positions that are divided, and all others are in every window. The parts do not overlap.
    """
    if length <= max_length:
        yield list(range(length)), range(len(content))
        return
    room = max_length - (length - len(content))
    shared = min(overlap(max_length), room - 1)
    for start in range(0, len(content) - shared, room - shared):
        last = start + room >= len(content)
        own = range(start and start + shared // 2, len(content) if last else start + room - (shared + 1) // 2)
        yield [*range(content[0]), *content[start : start + room], *range(content[-1] + 1, length)], own
