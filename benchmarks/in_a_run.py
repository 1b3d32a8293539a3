"""The speed of the steps inside a whole `silotune run` of a workload, on the batches that its site samples."""

import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import tomli_w
from workloads import Workload

import silotune
from silotune.client_app import training_round
from silotune.privacy.plan import Plan
from silotune.schema.settings import Compute

_UNITS = 1000


def tokens_per_second(workload: Workload, data_root: Path, compute: Compute, batch: int, steps: int) -> float:
    recipe, counted = workload.recipe, {"tokens": 0, "seconds": 0.0}
    train, sample = training_round.train, Plan.sample

    def timed(*arguments: Any) -> Any:
        began = time.perf_counter()
        update = train(*arguments)
        counted["seconds"] += time.perf_counter() - began
        return update

    def counting(plan: Plan, units: Any) -> Any:
        taken = sample(plan, units)
        counted["tokens"] += sum(len(example.ids) for unit in taken for example in unit)
        return taken

    job = recipe.model_dump(exclude_unset=True) | {"rounds": 1, "compute": compute.model_dump(exclude_unset=True)}
    job["training"] |= {"batch_size": batch, "local_steps": steps}
    job["data"] = workload.columns.model_dump(exclude_unset=True)
    job["sites"] = {"only": {"train": workload.file, "epsilon": 3.0, "max_train_units": max(_UNITS, 4 * batch)}}
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(training_round, "train", timed),
        mock.patch.object(Plan, "sample", counting),
    ):
        Path(scratch, "job.toml").write_text(tomli_w.dumps(job))
        silotune.run(Path(scratch, "job.toml"), data_root=data_root, out=Path(scratch, "run"))
    return counted["tokens"] / counted["seconds"]
