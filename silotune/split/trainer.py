"""The client's training loop, and the checkpoints that it and the server agree on."""

import logging
import math
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError

from silotune.data.record import Example
from silotune.errors import InputError, RunError
from silotune.schema.split import SplitTraining
from silotune.schema.split_run import Calibration, SplitProgress
from silotune.split.client import Client
from silotune.split.link import SessionLostError
from silotune.split.step import Exchange, accumulate, apply, micro_batches
from silotune.split.transcript import Recorder
from silotune.split.tuning import load_tensors, save_tensors
from silotune.training.optimizer import rate_factor

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_POOL = 4
_MOST_LOSSES = 3


def batches_of(examples: Sequence[Example], training: SplitTraining, seed: int) -> list[list[Example]]:
    """Every step's rows. A few steps at a time are sorted by length, so that little of a message is filling."""
    shuffler, size, steps = random.Random(seed), training.batch_size, []
    for _ in range(training.epochs):
        order = shuffler.sample(examples, len(examples))
        pools = (order[start : start + _POOL * size] for start in range(0, len(order), _POOL * size))
        epoch = [batch for pool in pools for batch in micro_batches(pool, size)]
        steps += shuffler.sample(epoch, len(epoch))
    return steps


def restore(client: Client, checkpoint: Path) -> SplitProgress:
    try:
        state, header = load_tensors(checkpoint)
        progress = SplitProgress.model_validate_json(header)
        client.restore(state)
    except (OSError, SafetensorError, KeyError, ValueError, RuntimeError):
        raise InputError(f"{checkpoint} is missing or damaged, or is not this run's. Start a new run.") from None
    return progress


class Trainer:
    def __init__(
        self,
        client: Client,
        run: str,
        batches: Sequence[Sequence[Example]],
        checkpoint: Path,
        recorder: Recorder | None = None,
        on_step: Callable[[int, int, float], None] | None = None,
    ) -> None:
        self._client, self._run, self._batches, self._checkpoint = client, run, batches, checkpoint
        self._recorder, self._on_step = recorder, on_step
        self.progress = SplitProgress()
        """As of the last checkpoint."""

    def train(self, finish: Callable[[], Result]) -> Result:
        """Go on from the last checkpoint, and again whenever the server has lost the session. `finish` runs while
        the session is open."""
        lost_at: list[int] = []
        while True:
            try:
                self._open()
                self._steps()
                return finish()
            except SessionLostError as error:
                lost_at.append(self.progress.step)
                if lost_at.count(self.progress.step) >= _MOST_LOSSES:
                    raise RunError(f"{error} That keeps happening before a checkpoint is reached.") from None
                log.warning("%s Going back to step %d.", error, self.progress.step)

    def _open(self) -> None:
        client = self._client
        if self._checkpoint.exists():
            self.progress = restore(client, self._checkpoint)
            if client.link:
                client.link.traffic = self.progress.traffic
            client.open(self._run, self.progress.step, self.progress.server_digest)
            return
        client.open(self._run)
        began = time.perf_counter()
        client.measure_features()
        calibrations = [self._calibrate(0, 1)] if client.defence.calibration else []
        self._save(0, [], calibrations, began)

    def _steps(self) -> None:
        client, job, total = self._client, self._client.job, len(self._batches)
        losses: list[float] = []
        calibrations: list[Calibration] = []
        began, schedule, every = time.perf_counter(), job.recipe.training, job.defence.calibrate_every
        for step in range(self.progress.step, total):
            if job.defence.calibration and job.defence.send_gradients and step and step % every == 0:
                calibrations.append(self._calibrate(step, 2))
            batches = micro_batches(self._batches[step], job.training.micro_batch_size)
            exchanges: list[Exchange] = []
            losses.append(accumulate(client, step, batches, exchanges.append if self._recorder else None))
            if not math.isfinite(losses[-1]):
                raise RunError(f"The loss at step {step + 1} is not finite. Lower `training.learning_rate`.")
            apply(client, step, len(batches), rate_factor(schedule, step, total))
            if self._recorder:
                self._recorder.record(step, exchanges)
            loss = losses[-1]
            if (step + 1) % job.training.checkpoint_every == 0 or step + 1 == total:
                self._save(step + 1, losses, calibrations, began)
                losses, calibrations, began = [], [], time.perf_counter()
            if self._on_step:
                self._on_step(step + 1, total, loss)

    def _calibrate(self, step: int, divisor: int) -> Calibration:
        before, after = self._client.calibrate(self._client.defence.calibration_tokens // divisor)
        return Calibration(step=step, before=before, after=after)

    def _save(self, step: int, losses: list[float], calibrations: list[Calibration], began: float) -> None:
        """The server saves first and keeps the checkpoint before too, so whenever either side dies, the server has
        the step that the client has."""
        link, last = self._client.link, self.progress
        remote: dict[str, Any] = {"server_digest": link.save(step, last.step), "traffic": link.traffic} if link else {}
        progress = SplitProgress(
            step=step,
            losses=last.losses + losses,
            calibrations=last.calibrations + calibrations,
            seconds=last.seconds + time.perf_counter() - began,
            **remote,
        )
        save_tensors(self._checkpoint, self._client.state(), progress.model_dump_json())
        self.progress = progress
