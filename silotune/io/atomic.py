"""Writing a file or a folder so that a crash leaves all of the old content or all of the new."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from silotune.io.disk import writing


def write_atomically(path: Path, content: bytes, *, secret: bool = False) -> None:
    """A `secret` file has mode 0600 from its first byte, and is owned like its folder, which is made if need be."""
    partial, mode = _beside(path, "partial"), 0o600 if secret else 0o666
    with writing(path):
        if secret:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)
        try:
            with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                if secret and os.geteuid() == 0:
                    owner = path.parent.stat()
                    os.fchown(file.fileno(), owner.st_uid, owner.st_gid)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except BaseException:
            with suppress(OSError):
                partial.unlink()
            raise
        _sync(path.parent)


def write_new(path: Path, content: bytes) -> None:
    """For a path that was free when a long command began, and may have been taken since."""
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
    write_atomically(path, content)


@contextmanager
def replacing_folder(path: Path, *, secret: bool = False) -> Iterator[Path]:
    """Yield an empty folder that becomes `path` when the block ends. An earlier one is deleted only after that."""
    partial, earlier = _beside(path, "partial"), _beside(path, "earlier")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with writing(path):
            partial.mkdir(mode=0o700 if secret else 0o777, parents=True)
            yield partial
            for entry in (*partial.rglob("*"), partial):
                _sync(entry)
            if path.is_dir() and any(path.iterdir()):
                shutil.rmtree(earlier, ignore_errors=True)
                path.rename(earlier)
            partial.replace(path)
    except BaseException:
        if earlier.exists() and not path.exists():
            earlier.rename(path)
        shutil.rmtree(partial, ignore_errors=True)
        raise
    _sync(path.parent)
    shutil.rmtree(earlier, ignore_errors=True)


def _beside(path: Path, role: str) -> Path:
    return path.with_name(f".{path.name}.{role}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
