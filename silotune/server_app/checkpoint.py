"""All that a run needs to go on, in one file with its checksum, so that replacing it is atomic."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.numpy
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from silotune.errors import InputError
from silotune.io.atomic import write_atomically
from silotune.io.checksums import checksum_of_tensors
from silotune.io.disk import writing
from silotune.schema.run import Progress
from silotune.training.architecture import Architecture, Weights

log = logging.getLogger(__name__)

_GROUPS = ("weights", "best", "server")
_PREVIOUS = "previous.safetensors"


class DamagedCheckpointError(InputError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is {'damaged' if path.exists() else 'missing'}. Restore it, or start a new run.")


@dataclass(frozen=True)
class Checkpoint:
    weights: Weights
    best: Weights = field(default_factory=dict)
    """The weights of the best round on the validation set, if there is one."""
    server: Weights = field(default_factory=dict)
    progress: Progress = field(default_factory=Progress)

    def save(self, path: Path) -> None:
        """The one before is kept beside it. It is moved first, so that the disk never has to hold three."""
        tensors = {f"{group}/{name}": value for group in _GROUPS for name, value in getattr(self, group).items()}
        progress = self.progress.model_dump_json()
        content = safetensors.numpy.save(
            tensors, {"progress": progress, "sha256": checksum_of_tensors(progress, tensors)}
        )
        if path.exists():
            with writing(path):
                path.replace(path.with_name(_PREVIOUS))
        write_atomically(path, content)

    def for_text(self, architecture: Architecture) -> "Checkpoint":
        """Earlier releases also adapted the vision tower of a model that has one, which changes no answer."""
        idle = tuple(name for name in self.weights if not architecture.reads_text(name))
        weights, best, server = (
            {name: value for name, value in group.items() if not name.endswith(idle)}
            for group in (self.weights, self.best, self.server)
        )
        return Checkpoint(weights, best, server, self.progress)

    @staticmethod
    def load(path: Path) -> "Checkpoint":
        groups: dict[str, Weights] = {group: {} for group in _GROUPS}
        try:
            with safe_open(path, "numpy") as file:
                header, tensors = file.metadata(), {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            # Earlier releases wrote no checksum.
            if header.keys() != {"progress"} and header["sha256"] != checksum_of_tensors(header["progress"], tensors):
                raise DamagedCheckpointError(path)
            for key, value in tensors.items():
                group, name = key.split("/", 1)
                groups[group][name] = value
            progress = Progress.model_validate_json(header["progress"])
        except ValidationError:
            raise InputError(f"{path} is damaged, or from a newer Silotune. Restore it, or start a new run.") from None
        except (FileNotFoundError, SafetensorError, ValueError, KeyError, TypeError, AttributeError):
            raise DamagedCheckpointError(path) from None
        return Checkpoint(groups["weights"], groups["best"], groups["server"], progress)

    @staticmethod
    def newest(path: Path, start: Weights, rounds: int | None) -> "Checkpoint":
        """The one at `path`, or else the one before. `rounds` is how many the run is known to have finished.

        The sites answer the last round again at no cost, so `start` serves only a run that had got no further.
        """
        previous, damaged = path.with_name(_PREVIOUS), path.exists()
        try:
            return Checkpoint.load(path)
        except DamagedCheckpointError:
            try:
                found = Checkpoint.load(previous)
            except DamagedCheckpointError:
                if previous.exists() or (damaged if rounds is None else rounds > 1):
                    raise DamagedCheckpointError(path) from None
                found = Checkpoint(start)
        if damaged:
            log.warning("%s is damaged, so the run goes on from round %d.", path, len(found.progress.history) + 1)
            # Or the next save would keep it in place of the sound one.
            path.replace(path.with_name("damaged.safetensors"))
        return found
