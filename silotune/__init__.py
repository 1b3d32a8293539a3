"""Silotune: private federated LoRA fine-tuning.

The names in `__all__`, and the strategies in `silotune.strategies`, are the public API. They load on first use, so
that importing the package does not import PyTorch.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# Flower reads these when it is first imported, and would otherwise contact its makers.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
# Loading a model contacts its own repository alone. Hugging Face's libraries would also report usage and fetch kernels.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("USE_HUB_KERNELS", "0")

if TYPE_CHECKING:
    from silotune.api.auditing import AuditResult, audit
    from silotune.api.calibrating import calibrate
    from silotune.api.checking import check, check_job
    from silotune.api.comparing import CompareResult, compare
    from silotune.api.counting import StatsResult, stats
    from silotune.api.evaluating import evaluate
    from silotune.api.exporting import export
    from silotune.api.federation import Federation
    from silotune.api.flower_app import AppResult, app
    from silotune.api.hospital import Hospital
    from silotune.api.planning import JobPlan, plan
    from silotune.api.predicting import predict
    from silotune.api.proposing import InitResult, init
    from silotune.api.running import RunResult, demo, run
    from silotune.api.split import SplitResult, split_serve, split_train
    from silotune.api.split_using import split_attack, split_predict
    from silotune.errors import InputError, RunError, SilotuneError
    from silotune.progress import Watcher
    from silotune.schema.findings import FileCheck, JobCheck
    from silotune.schema.split_run import Attacks
    from silotune.server_app.jobs import load_job
    from silotune.tasks.prediction import Prediction

__all__ = [
    "AppResult",
    "Attacks",
    "AuditResult",
    "CompareResult",
    "Federation",
    "FileCheck",
    "Hospital",
    "InitResult",
    "InputError",
    "JobCheck",
    "JobPlan",
    "Prediction",
    "RunError",
    "RunResult",
    "SilotuneError",
    "SplitResult",
    "StatsResult",
    "Watcher",
    "app",
    "audit",
    "calibrate",
    "check",
    "check_job",
    "compare",
    "demo",
    "evaluate",
    "export",
    "init",
    "load_job",
    "plan",
    "predict",
    "run",
    "split_attack",
    "split_predict",
    "split_serve",
    "split_train",
    "stats",
]

_HOMES = {
    "api.auditing": ("AuditResult", "audit"),
    "api.checking": ("check", "check_job"),
    "api.comparing": ("CompareResult", "compare"),
    "api.counting": ("StatsResult", "stats"),
    "api.evaluating": ("evaluate",),
    "api.exporting": ("export",),
    "api.federation": ("Federation",),
    "api.flower_app": ("AppResult", "app"),
    "api.hospital": ("Hospital",),
    "api.planning": ("JobPlan", "plan"),
    "api.predicting": ("predict",),
    "tasks.prediction": ("Prediction",),
    "api.calibrating": ("calibrate",),
    "api.proposing": ("InitResult", "init"),
    "api.running": ("RunResult", "demo", "run"),
    "api.split": ("SplitResult", "split_serve", "split_train"),
    "api.split_using": ("split_attack", "split_predict"),
    "errors": ("InputError", "RunError", "SilotuneError"),
    "schema.findings": ("FileCheck", "JobCheck"),
    "progress": ("Watcher",),
    "schema.split_run": ("Attacks",),
    "server_app.jobs": ("load_job",),
}


def __getattr__(name: str) -> Any:
    if name == "strategies":
        return importlib.import_module("silotune.strategies")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"silotune.{home}"), name)
    raise AttributeError(f"module 'silotune' has no attribute '{name}'")
