"""Running out of memory, as one error whichever library meets it."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from silotune.errors import RunError, SilotuneError


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's are told by their words, so that asking does not import it."""
    words = ("can't allocate memory", "out of memory")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(map(str(error).count, words)))


@contextmanager
def needing_memory(fix: str) -> Iterator[None]:
    try:
        yield
    except SilotuneError:
        raise
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        # The frames hold whatever filled the memory.
        traceback.clear_frames(error.__traceback__)
        raise RunError(f"There is not enough memory. {fix}") from None
