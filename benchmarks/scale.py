"""How a whole embedded run scales: with the model, the number of sites and the number of rounds.

Each run has a process of its own, so that its memory is its own.
"""

import csv
import multiprocessing
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import meters
import tomli_w
import torch
import transformers

import silotune
from silotune.client_app import handler, training_round
from silotune.data.probe import PROBE_TEXTS
from silotune.eval.evaluator import Evaluator
from silotune.schema.run import Round

RECIPES = Path(__file__).parents[1] / "recipes"
LARGE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "num_attention_heads": 32}
LARGE |= {"num_key_value_heads": 32, "head_dim": 64}
"""SmolLM2-1.7B's shape."""


class Meter(silotune.Watcher):
    def __init__(self) -> None:
        self.resident: list[int] = []
        self.working = 0.0

    def finished_round(self, result: Round) -> None:
        self.resident.append(meters.resident_bytes())

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any, **options: Any) -> Any:
            began = time.perf_counter()
            try:
                return function(*arguments, **options)
            finally:
                self.working += time.perf_counter() - began

        return wrapper


def _run(recipe: str, data_root: Path, overrides: list[str], out: Path) -> dict[str, Any]:
    meter = Meter()
    for owner, name in ((training_round, "train"), (handler, "score"), (Evaluator, "measure")):
        setattr(owner, name, meter.timed(getattr(owner, name)))
    result = silotune.run(RECIPES / recipe, data_root=data_root, overrides=overrides, out=out, watcher=meter)
    site = next(iter(result.summary.sites.values()))
    return {
        "training_and_evaluation_s": meter.working,
        "resident_bytes": meter.resident,
        "peak_bytes": meters.resident_bytes("VmHWM"),
        "bytes_per_site_and_round": (site.bytes_down + site.bytes_up) // result.summary.rounds,
    }


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def run(recipe: str, data_root: Path, overrides: list[str]) -> dict[str, Any]:
    """The seconds include starting Python and importing the libraries."""
    with tempfile.TemporaryDirectory() as scratch:
        began = time.perf_counter()
        figures = _apart(_run, recipe, data_root, ["compute.device=cpu", *overrides], Path(scratch, "run"))
        return figures | {"seconds": time.perf_counter() - began}


def _write_large_model(folder: str) -> None:
    small = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config = transformers.AutoConfig.from_pretrained(small, **LARGE)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    for parameter in model.requires_grad_(False).parameters():
        parameter.normal_(std=0.02) if parameter.ndim > 1 else parameter.fill_(1.0)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(small).save_pretrained(folder)


def large(data_root: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as model:
        _apart(_write_large_model, model)
        sites = ["sites.irf=", "sites.multiwd=", "sites.dreaddit.test=", "sites.dreaddit.max_train_units=3"]
        steps = ["privacy.mechanism=dp-sgd", "rounds=1", "training.local_steps=1", "training.batch_size=3"]
        figures = run("imhi.toml", data_root, [f"model={model}", "lora.layers=", *sites, *steps])
    print(f"1.7B weights, one private round: {figures['peak_bytes'] / 1e9:.1f} GB at most, {figures['seconds']:.0f} s")
    print(f"  {figures['bytes_per_site_and_round'] / 1e6:.0f} MB a site and round, there and back")
    return figures


def _write_notes(path: Path, rows: int) -> None:
    """Short made-up rows, of about 40 tokens."""
    chance, words = random.Random(path.name), " ".join(PROBE_TEXTS).split()
    notes = [(" ".join(chance.choices(words, k=chance.randrange(20, 45))), chance.choice("ab")) for _ in range(rows)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("note", "label"), *notes])


def stream(data_root: Path, rows: int = 80) -> dict[str, Any]:
    """One private job, with adapters on the top two layers, resident and streamed. The checkpoint was just written, so
    both runs read it from the system's cache."""
    figures = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _apart(_write_large_model, str(folder / "model"))
        _write_notes(folder / "train.csv", rows)
        _write_notes(folder / "test.csv", rows // 4)
        job = {
            "model": str(folder / "model"),
            "labels": ["a", "b"],
            "rounds": 4,
            "data": {"text": "{note}", "label": "label"},
            "lora": {"layers": 2},
            "training": {"local_steps": 4, "max_length": 128},
            "sites": {"clinic": {"epsilon": 3.0, "train": "train.csv", "test": "test.csv"}},
        }
        (folder / "job.toml").write_text(tomli_w.dumps(job))
        for name, setting in (("streamed", "true"), ("resident", "false")):
            figures[name] = each = run(str(folder / "job.toml"), folder, [f"compute.stream={setting}"])
            print(f"1.7B weights, {name}: {each['peak_bytes'] / 1e9:.2f} GB at most, {each['seconds']:.0f} s")
    ratio = figures["streamed"]["seconds"] / figures["resident"]["seconds"]
    print(f"  streaming takes {ratio:.2f} times as long")
    return figures | {"time_ratio": ratio}


def sites(data_root: Path) -> dict[str, Any]:
    figures = {}
    for count in (10, 100):
        split = ["split.method=even", "split.column=", "split.groups=", f"split.sites={count}", "rounds=2"]
        figures[str(count)] = each = run("dreaddit-sites.toml", data_root, split)
        print(f"{count} sites on the same data: {each['seconds']:.0f} s, {each['peak_bytes'] / 1e9:.2f} GB at most")
    return figures


def rounds(data_root: Path) -> dict[str, Any]:
    figures = run("dreaddit-sites.toml", data_root, ["privacy.mechanism=dp-sgd", "rounds=20", "training.local_steps=2"])
    resident = figures["resident_bytes"]
    print(
        "Resident GB after rounds 2, 5, 10, 15 and 20:", *(f"{resident[n - 1] / 1e9:.2f}" for n in (2, 5, 10, 15, 20))
    )
    rest = 1 - figures["training_and_evaluation_s"] / figures["seconds"]
    print(f"  {figures['seconds']:.0f} s, of which {rest:.1%} is neither training nor evaluation")
    return figures


def start(data_root: Path) -> dict[str, Any]:
    command = [Path(sys.executable).with_name("silotune"), "--help"]
    times = [meters.seconds(lambda: subprocess.check_output(command), torch.device("cpu")) for _ in range(7)]
    print(f"silotune --help: {statistics.median(times):.2f} s")
    return {"help_s": statistics.median(times)}


def main() -> None:
    parts = {part.__name__: part for part in (start, rounds, sites, large, stream)}
    parser = meters.parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    figures: dict[str, Any] = {"machine": meters.machine(torch.device("cpu"))}
    print(figures["machine"])
    for name in arguments.parts:
        figures[name] = parts[name](arguments.data_root)
        meters.save(arguments.json, figures)


if __name__ == "__main__":
    main()
