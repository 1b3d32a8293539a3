"""Speed and memory of one training step: Silotune with privacy, against PEFT with and without Opacus.

Every contender has its own process. They take turns on the same examples, with the same type, threads and LoRA
shape, and no dropout. Noise and the optimizer are inside the timing; Silotune's cache of frozen layers is off.
The tuned peers get Silotune's settings of the memory allocator too.
"""

import multiprocessing
import statistics
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import meters
import torch
from peers import Options, Peer
from workloads import WORKLOADS, Workload

from silotune.data.record import Example
from silotune.privacy.plan import Plan
from silotune.schema.settings import Compute
from silotune.training import hardware
from silotune.training.architecture import Architecture
from silotune.training.backbone import Backbone
from silotune.training.learner import Learner, group_units
from silotune.training.trainer import train
from silotune.training.weights import initial_weights

_CLIPPING = ("hooks", "ghost")

_step: Callable[[Sequence[Example], int], object]


@dataclass(frozen=True)
class Setting:
    workload: Workload
    examples: list[Example]
    device: torch.device
    dtype: torch.dtype
    steps: int

    @property
    def tokens(self) -> int:
        return sum(len(example.ids) for example in self.examples)


@dataclass(frozen=True)
class Ours:
    isolated: bool
    """One row a pass, as at a site that does not trust the server's weights."""


def _load(setting: Setting, options: Options | Ours) -> None:
    """In a contender's process. The warm-up is short on a CPU, where no kernel has to be chosen for a shape."""
    global _step
    warnings.simplefilter("ignore")
    recipe = setting.workload.recipe
    if isinstance(options, Options):
        _step = Peer(recipe, options, setting.device, setting.dtype).train
        if options.micro_batch and setting.device.type == "cpu":
            hardware.keep_freed_memory()
    else:
        precision = "bf16" if setting.dtype == torch.bfloat16 else "fp32"
        compute = Compute.model_validate({"device": setting.device.type, "precision": precision})
        learner = Learner(Backbone(Architecture.of(recipe), compute), recipe, isolated=options.isolated)
        weights = initial_weights(learner.architecture, 0)

        def _step(examples: Sequence[Example], steps: int) -> object:
            plan = Plan(len(examples), 1.0, 1.0, 1.0, 1, steps)
            return train(learner, weights, group_units(examples), plan, 1, recipe.labels)

    whole = setting.device.type == "cuda" and options != Ours(isolated=True)
    _step(setting.examples if whole else setting.examples[:1], 2 if whole else 1)


def _measure(setting: Setting) -> tuple[float, int]:
    took = meters.seconds(lambda: _step(setting.examples, setting.steps), setting.device)
    return setting.steps * setting.tokens / took, meters.peak_bytes(setting.device)


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"))


def _choose(setting: Setting) -> dict[str, Options | Ours]:
    """Each peer's fastest options. The way of clipping is settled first, and then the rest."""
    # Half a batch is enough to rank them on a CPU, where a step is long and the largest micro-batch is smaller.
    if setting.device.type == "cpu":
        setting = replace(setting, examples=setting.examples[: len(setting.examples) // 2])
    sizes = setting.workload.micro_batches[setting.device.type]
    tuned = list(product(sizes, (True,) if setting.dtype == torch.float32 else (True, False)))
    speeds: dict[Options, float] = {}

    def speed(options: Options) -> float:
        if options not in speeds:
            try:
                process.submit(_load, setting, options).result()
                speeds[options] = process.submit(_measure, setting).result()[0]
                print(f"  {options}: {speeds[options]:,.0f} tokens/s", file=sys.stderr)
            except RuntimeError as error:
                speeds[options] = 0.0
                print(f"  {options} does not run: {str(error)[:100]}", file=sys.stderr)
        return speeds[options]

    with _process() as process:
        clipping = max((Options(mode, sizes[1]) for mode in _CLIPPING), key=speed).clipping
        return {
            "silotune": Ours(isolated=False),
            "silotune_isolated": Ours(isolated=True),
            "peft": Options(),
            "peft_tuned": max((Options(None, *choice) for choice in tuned), key=speed),
            "opacus": max((Options(mode) for mode in _CLIPPING), key=speed),
            "opacus_tuned": max((Options(clipping, *choice) for choice in tuned), key=speed),
        }


def _operations(setting: Setting) -> int:
    """Four for each frozen weight that a real token passes through in Silotune, which is fewer than in its peers:
    only answer tokens reach the output layer, and a classifier's last layer computes one position a row."""
    architecture, examples = Architecture.of(setting.workload.recipe), setting.examples
    total = 0
    for name, depth in architecture.linears.items():
        outputs, inputs = architecture.features(name)
        pooled = architecture.head and depth == architecture.depth - 1 and not name.endswith(("key", "value"))
        total += outputs * inputs * (len(examples) if pooled else setting.tokens)
    config = architecture.config
    return 4 * (total + config.vocab_size * config.hidden_size * sum(len(example.targets) for example in examples))


def compare(setting: Setting, repeats: int) -> dict[str, Any]:
    chosen = _choose(setting)
    samples: dict[str, list[tuple[float, int]]] = {name: [] for name in chosen}
    ratios: dict[str, list[float]] = {name: [] for name in chosen}
    rates = []
    # The two tutorial loops do not fit in memory together. So there are two heats, and Silotune is in both.
    for heat in (("silotune", "silotune_isolated", "peft", "peft_tuned"), ("silotune", "opacus", "opacus_tuned")):
        with ExitStack() as stack:
            meter, processes = stack.enter_context(_process()), {name: stack.enter_context(_process()) for name in heat}
            for name, process in processes.items():
                process.submit(_load, setting, chosen[name]).result()
            for _ in range(repeats):
                rates.append(meter.submit(meters.product_rate, setting.device, setting.dtype).result())
                for name, process in processes.items():
                    # On a GPU, one row a pass is so much slower that a part of the batch must do.
                    brief = setting.device.type == "cuda" and name == "silotune_isolated"
                    turn = replace(setting, examples=setting.examples[:16], steps=1) if brief else setting
                    samples[name].append(process.submit(_measure, turn).result())
                    # A shared machine's speed drifts, so a ratio is taken within one turn.
                    ratios[name].append(samples["silotune"][-1][0] / samples[name][-1][0])
    result: dict[str, Any] = {
        name: {
            "tokens_per_s": statistics.median(speed for speed, _ in taken),
            "peak_bytes": statistics.median_low(peak for _, peak in taken),
            "our_speed": statistics.median(ratios[name]),
            "samples": [speed for speed, _ in taken],
            "options": asdict(chosen[name]),
        }
        for name, taken in samples.items()
    }
    ours = result["silotune"]
    ours["product_rate"] = statistics.median(rates)
    ours["share_of_product_rate"] = ours["tokens_per_s"] / setting.tokens * _operations(setting) / ours["product_rate"]
    return result


def show(name: str, result: dict[str, Any]) -> None:
    ours = result["silotune"]
    print(f"\n{name:18}{'tokens/s':>10}{'peak GB':>9}{'our speed':>11}{'our memory':>12}  options")
    for contender, figures in result.items():
        speed, peak = figures["tokens_per_s"], figures["peak_bytes"]
        options = ", ".join(f"{key}={value}" for key, value in figures["options"].items() if value is not None)
        print(
            f"{contender:18}{speed:10,.0f}{peak / 1e9:9.2f}{figures['our_speed']:10.2f}x"
            f"{ours['peak_bytes'] / peak:11.2f}x  {options}"
        )
    print(
        f"Silotune reaches {ours['share_of_product_rate']:.0%} of {ours['product_rate'] / 1e9:,.0f} GFLOP/s.",
        flush=True,
    )


def main() -> None:
    parser = meters.parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--models", type=Path, help="A folder that holds the models, by the last part of their ids.")
    arguments = parser.parse_args()
    multiprocessing.set_forkserver_preload(["opacus", "peft", "silotune.training.trainer"])
    compute = Compute(device=arguments.device, precision=arguments.precision)
    device = hardware.choose_device(compute)
    dtype = hardware.choose_dtype(compute, device)
    figures: dict[str, Any] = {"machine": meters.machine(device), "dtype": str(dtype), "workloads": {}}
    print(f"{figures['machine']}; {dtype}")
    for name in arguments.workloads:
        workload = WORKLOADS[name].at(arguments.models)
        examples = workload.examples(arguments.data_root, workload.batch[device.type])
        setting = Setting(workload, examples, device, dtype, steps=5 if device.type == "cuda" else 1)
        figures["workloads"][name] = compare(setting, arguments.repeats)
        show(name, figures["workloads"][name])
        meters.save(arguments.json, figures)


if __name__ == "__main__":
    main()
