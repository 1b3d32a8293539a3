"""A full disk, as one error whichever library meets it."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from silotune.errors import FullDiskError, SilotuneError

_FULL = (errno.ENOSPC, errno.EDQUOT)
_COPIES_IN_A_ROUND, _SMALL_FILES = 4, 2**18


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Raise `FullDiskError` if the block fails for want of room at `path`."""
    try:
        yield
    except SilotuneError:
        raise
    except Exception as error:
        # safetensors, tokenizers and `copytree` raise errors of their own, which keep only the system's words.
        for number in _FULL:
            if os.strerror(number) in str(error):
                raise FullDiskError(path, number) from None
        raise


def require_room(folder: Path, size: int) -> None:
    """Takes the room for a moment, since a file system's figure for its free space leaves out quotas and inodes."""
    with writing(folder), tempfile.TemporaryFile(buffering=0, dir=folder) as file:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)


def require_room_for_round(folder: Path, weights: int) -> None:
    """Before a charge, so that no budget goes on a result that cannot be kept. `weights` is how many are trained.

    A checkpoint holds up to four numbers for each weight, and so does a masked reply with its journal.
    """
    require_room(folder, _COPIES_IN_A_ROUND * 4 * weights + _SMALL_FILES)
