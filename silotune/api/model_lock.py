"""Calls that work on a model take turns, from whichever threads they come.

They share one backbone, whose layers read the adapter of the call in progress. Flower's task identity belongs to the
whole process too, and so does PyTorch's default type, which changes while a model loads.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_turn = threading.RLock()


@contextmanager
def model_lock() -> Iterator[None]:
    with _turn:
        yield
