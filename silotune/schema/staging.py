"""Which jobs are trained in stages, and the defaults that follow from that."""

from typing import Any, get_args

from pydantic import BaseModel

from silotune.schema.tasks import TaskName, Traits, traits_of

MOST_STAGED_ROWS = 1024
"""Of one unit. Its norm takes memory that grows with their square."""

_ROUNDS, _GENERATION_ROUNDS = 41, 20
_EVALUATE_EVERY = 4
_LEAST_TO_CALIBRATE, _FOR_A_HISTOGRAM, _FOR_A_SCALE = 10, 0.05, 0.01

BY_RULE = {
    "training": {"optimizer", "learning_rate", "head_learning_rate", "momentum", "schedule"},
    "privacy": {"clip_norm"},
}
"""In stages these follow from the noise, unless the job sets them."""

# A DP-SGD job that sets any of these was written for local steps at the sites, and keeps them.
_LOCAL_KEYS = {
    "": {"rounds", "defences", "feedback", "start_from"},
    "training": {
        *BY_RULE["training"],
        "weight_decay",
        "warmup",
        "batch_size",
        "batch_share",
        "local_steps",
        "proximal_mu",
    },
    "privacy": {"clip_norm", "scales"},
    "server": {"optimizer", "learning_rate", "fraction", "wire_dtype"},
    "validation": {"patience"},
}
_LOCAL_STRATEGIES = ("fedpower", "ffa-lora", "fedsvd")
_OPTIMIZER_KEYS = {"optimizer", "learning_rate", "momentum", "schedule"}

TURNS_A = ("fedpower", "fedsvd")
"""Strategies that give A a new basis in every round."""


def with_stages(job: dict[str, Any]) -> dict[str, Any]:
    """The keys of a job file, with those that its mechanism implies. Whatever is malformed is left for the schema."""
    tables = {name: _keys(job.get(name, {})) for name in _LOCAL_KEYS if name}
    mechanism = tables["privacy"].get("mechanism", "dp-sgd")
    if mechanism == "none":
        # Like `epsilon`, these may stay in the file while privacy is switched off.
        idle = ("stages",) if job.get("validation") else ("stages", "calibration")
        return {key: value for key, value in job.items() if key not in idle}
    shared = mechanism == "shared-noise"
    if not (shared or job.get("stages") is not None or (mechanism == "dp-sgd" and _is_minimal(job, tables))):
        return job
    defaults: dict[str, dict[str, Any]] = {
        "training": {"local_steps": 1},
        "privacy": {"dishonest_sites": 1} if shared else {},
        "server": ({} if job.get("feedback") else {"evaluate_every": _EVALUATE_EVERY})
        | ({"secure_sum": True} if shared else {}),
    }
    filled = {
        name: keys | tables[name] for name, keys in defaults.items() if isinstance(job.get(name, {}), dict | BaseModel)
    }
    stages = job.get("stages")
    if stages is None or isinstance(stages, dict | BaseModel):
        fitted = {"fit_a": True} if _fits_a(job, tables) else {}
        stages = {"calibration_share": _calibration_share(job)} | fitted | _keys(stages)
    return {"rounds": _default_rounds(_keys(stages))} | job | filled | {"stages": stages}


def without_stages(document: dict[str, Any]) -> None:
    """Undo `with_stages` in a job that has its defaults spelt out, for a baseline without privacy.

    Stages are a way to live with noise. Without it a job takes local steps, and so should its baseline.
    """
    if document["privacy"].pop("dishonest_sites", None):
        document["server"]["secure_sum"] = False
    if (stages := document.pop("stages", None)) is not None:
        del document["training"]["local_steps"]
        if not document.get("validation"):
            document.pop("calibration", None)
        if document["rounds"] == _default_rounds(stages):
            del document["rounds"]


def _default_rounds(stages: dict[str, Any]) -> int:
    return _GENERATION_ROUNDS if stages.get("fit_a") else _ROUNDS


def _fits_a(job: dict[str, Any], tables: dict[str, dict[str, Any]]) -> bool:
    """A stored job spells out `rounds` and `calibration_share`, and omits a false `fit_a`. It must not change."""
    training, stored = tables["training"], "rounds" in job and "calibration_share" in _keys(job.get("stages"))
    own_optimizer = _OPTIMIZER_KEYS & training.keys() or training.get("weight_decay") or training.get("warmup")
    own_a = (
        job.get("start_from")
        or job.get("strategy") in TURNS_A
        or _keys(tables["privacy"].get("scales")).get("a", 1) != 1
    )
    return _traits(job).generates and not (stored or own_optimizer or own_a)


def _calibration_share(job: dict[str, Any]) -> float:
    """Feedback can spend the budget before the last round."""
    traits, rounds, labels = _traits(job), job.get("rounds", _ROUNDS), job.get("labels")
    wanted = _keys(job.get("calibration")).get("enabled", True) and not (job.get("validation") or job.get("feedback"))
    if not (wanted and traits.classifies and isinstance(rounds, int) and rounds >= _LEAST_TO_CALIBRATE):
        return 0.0
    return _FOR_A_SCALE if traits.exclusive and isinstance(labels, list) and len(labels) > 2 else _FOR_A_HISTOGRAM


def _traits(job: dict[str, Any]) -> Traits:
    return traits_of(job["task"] if job.get("task") in get_args(TaskName) else get_args(TaskName)[0])


def _is_minimal(job: dict[str, Any], tables: dict[str, dict[str, Any]]) -> bool:
    if job.get("strategy") in _LOCAL_STRATEGIES:
        return False
    rows = tables["privacy"].get("max_rows_per_unit")
    if isinstance(rows, int) and rows > MOST_STAGED_ROWS:
        return False
    return not any(keys & (tables[name] if name else job).keys() for name, keys in _LOCAL_KEYS.items())


def _keys(table: Any) -> dict[str, Any]:
    if isinstance(table, BaseModel):
        return {key: getattr(table, key) for key in table.model_fields_set}
    return table if isinstance(table, dict) else {}
