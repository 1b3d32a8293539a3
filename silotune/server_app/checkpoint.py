"""All that a run needs to go on, in one file, so that replacing it is atomic."""

from dataclasses import dataclass, field
from pathlib import Path

import safetensors.numpy
from safetensors import SafetensorError, safe_open

from silotune.errors import InputError
from silotune.io.atomic import write_atomically
from silotune.schema.run import Progress
from silotune.training.architecture import Weights

_GROUPS = ("weights", "best", "server")


@dataclass(frozen=True)
class Checkpoint:
    weights: Weights
    best: Weights = field(default_factory=dict)
    """The weights of the best round on the validation set, if there is one."""
    server: Weights = field(default_factory=dict)
    progress: Progress = field(default_factory=Progress)

    def save(self, path: Path) -> None:
        tensors = {f"{group}/{name}": value for group in _GROUPS for name, value in getattr(self, group).items()}
        write_atomically(path, safetensors.numpy.save(tensors, {"progress": self.progress.model_dump_json()}))

    @staticmethod
    def load(path: Path) -> "Checkpoint":
        groups: dict[str, Weights] = {group: {} for group in _GROUPS}
        try:
            with safe_open(path, "numpy") as file:
                progress = Progress.model_validate_json(file.metadata()["progress"])
                for key in file.keys():  # noqa: SIM118
                    group, name = key.split("/", 1)
                    groups[group][name] = file.get_tensor(key)
        except (OSError, SafetensorError, ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged, or from a newer Silotune. Restore it, or start a new run.") from None
        return Checkpoint(groups["weights"], groups["best"], groups["server"], progress)
