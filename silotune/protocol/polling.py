"""How often to ask the SuperLink for a message, since it cannot say when it has one."""

SHORTEST, LONGEST = 0.1, 3.0
"""In seconds. The longest is a stock SuperNode's only pause."""


def pause(waited: float, call: float) -> float:
    """Before the next call, when the wait has lasted `waited` seconds and the last call took `call`.

    A message is late by about a tenth of the wait for it. A SuperLink that is slow to answer is asked less often, so
    that many sites do not crowd out the calls that carry something.
    """
    return min(LONGEST, max(SHORTEST + waited / 10, 2 * call))
