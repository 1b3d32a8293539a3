"""Memory, room for the output, and devices."""

import subprocess
import sys

import pytest
from pydantic import ValidationError

from silotune.errors import InputError
from silotune.io.files import describe
from silotune.schema.settings import Compute
from silotune.training.hardware import choose_device

LITTLE_MEMORY = """
import resource, psutil, silotune.api.checking
from silotune.cli.main import main
most = psutil.Process().memory_info().vms + 40_000_000
resource.setrlimit(resource.RLIMIT_AS, (most, most))
main()
"""


def test_check_says_that_a_file_does_not_fit_in_memory(tmp_path):
    (file := tmp_path / "notes.csv").write_text("text,label\n" + "mild cough,routine\n" * 1_000_000)
    done = subprocess.run([sys.executable, "-c", LITTLE_MEMORY, "check", file], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "not enough memory" in done.stderr
    assert "export fewer rows" in done.stderr


def test_output_that_finds_no_room_is_one_message():
    with open("/dev/full", "w") as full:  # noqa: PTH123
        command = [sys.executable, "-E", "-c", "from silotune.cli.main import main; main()", "--version"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "standard output: No space left on device" in done.stderr


def test_a_list_of_gpus_is_explained():
    with pytest.raises(ValidationError) as caught:
        Compute(device="cuda:0,1")
    assert describe(caught.value) == (
        "`device`: 'cuda:0,1' has the wrong form. Write auto, cpu, cuda or cuda:N. Silotune uses one GPU at a time, so "
        "name one, as in cuda:0."
    )


@pytest.mark.parametrize("device", ["cuda:099", "cuda:256", f"cuda:{2**70}"])
def test_a_gpu_that_is_not_there_is_refused_however_it_is_numbered(device):
    with pytest.raises(InputError, match="PyTorch sees"):
        choose_device(Compute(device=device))
