import errno
import os
import pickle

import pytest

from silotune.errors import FullDiskError
from silotune.io.atomic import replacing_folder, write_atomically, write_new


def fail(*_):
    raise OSError("the disk is full")


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    file = tmp_path / "summary.json"
    write_atomically(file, b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="full"):
        write_atomically(file, b"new")
    assert file.read_bytes() == b"old"


def test_a_file_and_then_its_folder_are_synced(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    write_atomically(tmp_path / "key", b"secret", secret=True)
    assert synced == [(tmp_path / "key").stat().st_ino, tmp_path.stat().st_ino]
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600


def test_the_old_folder_stays_until_the_new_one_is_whole(tmp_path):
    folder = tmp_path / "adapter"
    folder.mkdir()
    (folder / "old").touch()
    with replacing_folder(folder) as partial:
        (partial / "new").touch()
        assert [file.name for file in folder.iterdir()] == ["old"]
    assert [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")] == ["adapter", "adapter/new"]


@pytest.mark.parametrize("failing", ["fsync", "replace"])
def test_a_failed_replacement_leaves_the_old_folder(tmp_path, monkeypatch, failing):
    folder = tmp_path / "adapter"
    folder.mkdir()
    (folder / "old").touch()
    monkeypatch.setattr(os, failing, fail)
    with pytest.raises(OSError, match="full"), replacing_folder(folder) as partial:
        (partial / "new").touch()
    assert [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")] == ["adapter", "adapter/old"]


def test_a_full_disk_is_one_error_and_leaves_nothing_behind(tmp_path):
    def export():
        with replacing_folder(tmp_path / "out") as partial:
            (partial / "config.json").write_text("{}")
            # As `tokenizers` reports it.
            raise Exception("No space left on device (os error 28)")

    with pytest.raises(FullDiskError, match="out: No space left on device") as caught:
        export()
    assert (pickle.loads(pickle.dumps(caught.value)).errno, list(tmp_path.iterdir())) == (errno.ENOSPC, [])


def test_a_new_file_takes_no_others_place(tmp_path):
    write_new(tmp_path / "out.csv", b"first")
    with pytest.raises(FileExistsError):
        write_new(tmp_path / "out.csv", b"second")
    assert (tmp_path / "out.csv").read_bytes() == b"first"
