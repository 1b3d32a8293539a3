"""Speed and memory of one training step: Silotune with privacy, against PEFT with and without Opacus.

Every contender has its own process. They take turns, each step on a batch that none has seen, with the same type,
threads and LoRA shape, and no dropout. Noise and the optimizer are inside the timing; Silotune's cache of frozen
layers is off. `silotune` is the arithmetic that a real site uses by default. The tuned peers get Silotune's settings
of the memory allocator too.
"""

import multiprocessing
import statistics
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import chain, cycle, islice, product
from pathlib import Path
from typing import Any

import in_a_run
import meters
import torch
from peers import Options, Peer
from workloads import WORKLOADS, Workload

from silotune.data.record import Example
from silotune.privacy.plan import Plan
from silotune.schema.settings import Compute
from silotune.training import hardware
from silotune.training.architecture import Architecture
from silotune.training.backbone import load_backbone
from silotune.training.learner import Learner, group_units
from silotune.training.trainer import train
from silotune.training.weights import initial_weights

_CLIPPING = ("hooks", "ghost")

_HEATS = (("silotune_batched", "silotune_run", "peft_tuned", "opacus_tuned"), ("peft",), ("opacus",))
"""Silotune is in each. The two tutorial loops do not fit in memory together."""

Batches = list[list[Example]]

_turn: Callable[[Batches], float]
"""Trains on some batches, and gives the tokens a second."""


@dataclass(frozen=True)
class Setting:
    workload: Workload
    data_root: Path
    compute: Compute

    @property
    def device(self) -> torch.device:
        return hardware.choose_device(self.compute)

    @property
    def dtype(self) -> torch.dtype:
        return hardware.choose_dtype(self.compute, self.device)

    def turns(self, count: int) -> list[Batches]:
        """No example is in two batches, unless the file has too few."""
        size, steps = self.workload.batch[self.device.type], 5 if self.device.type == "cuda" else 2
        examples = cycle(self.workload.examples(self.data_root, count * steps * size))
        return [[list(islice(examples, size)) for _ in range(steps)] for _ in range(count)]


@dataclass(frozen=True)
class Ours:
    arithmetic: str = "isolated"
    whole_run: bool = False


def _load(setting: Setting, options: Options | Ours, warm_up: Batches) -> None:
    """In a contender's process."""
    global _turn
    warnings.simplefilter("ignore")
    recipe = setting.workload.recipe
    if isinstance(options, Options):
        steps = Peer(recipe, options, setting.device, setting.dtype).train
        if options.micro_batch and setting.device.type == "cpu":
            hardware.keep_freed_memory()
    else:
        backbone = load_backbone(Architecture.of(recipe), setting.compute)
        learner = Learner(backbone, recipe, isolated=options.arithmetic == "isolated")
        weights = initial_weights(learner.architecture, 0)

        def steps(batches: Sequence[Sequence[Example]]) -> None:
            for examples in batches:
                train(
                    learner, weights, group_units(examples), Plan(len(examples), 1.0, 1.0, 1.0, 1, 1), 1, recipe.labels
                )

    def _turn(batches: Batches) -> float:
        if isinstance(options, Ours) and options.whole_run:
            shape = len(batches[0]), len(batches)
            return in_a_run.tokens_per_second(setting.workload, setting.data_root, setting.compute, *shape)
        return _tokens(batches) / meters.seconds(lambda: steps(batches), setting.device)

    steps(warm_up)


def _measure(setting: Setting, batches: Batches) -> tuple[float, int]:
    return _turn(batches), meters.peak_bytes(setting.device)


def _tokens(batches: Batches) -> int:
    return sum(len(example.ids) for batch in batches for example in batch)


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"))


def _choose(setting: Setting, turn: Batches, tutorials: bool) -> dict[str, Options | Ours]:
    """Each peer's fastest options. The way of clipping is settled first, and then the rest."""
    # One batch is enough to rank them on a CPU, where a step is long.
    warm_up, batches = ([turn[0][:2]], turn[1:]) if setting.device.type == "cpu" else (turn[:2], turn[2:])
    sizes = setting.workload.micro_batches[setting.device.type]
    tuned = list(product(sizes, (True,) if setting.dtype == torch.float32 else (True, False)))
    speeds: dict[Options, float] = {}

    def speed(options: Options) -> float:
        if options not in speeds:
            try:
                process.submit(_load, setting, options, warm_up).result()
                speeds[options] = process.submit(_measure, setting, batches).result()[0]
                print(f"  {options}: {speeds[options]:,.0f} tokens/s", file=sys.stderr)
            except RuntimeError as error:
                speeds[options] = 0.0
                print(f"  {options} does not run: {str(error)[:100]}", file=sys.stderr)
        return speeds[options]

    with _process() as process:
        clipping = max((Options(mode, sizes[1]) for mode in _CLIPPING), key=speed).clipping
        return {
            "silotune": Ours(),
            "silotune_run": Ours(whole_run=True),
            "silotune_batched": Ours("batched"),
            "peft": Options(),
            "peft_tuned": max((Options(None, *choice) for choice in tuned), key=speed),
            "opacus": max((Options(mode) for mode in _CLIPPING), key=speed) if tutorials else Options(clipping),
            "opacus_tuned": max((Options(clipping, *choice) for choice in tuned), key=speed),
        }


def _operations(setting: Setting, batches: Batches) -> int:
    """Four for each frozen weight that a real token passes through in Silotune, which is fewer than in its peers:
    only answer tokens reach the output layer, and a classifier's last layer computes one position a row."""
    architecture, examples = Architecture.of(setting.workload.recipe), list(chain(*batches))
    total = 0
    for name, depth in architecture.linears.items():
        outputs, inputs = architecture.features(name)
        pooled = architecture.head and depth == architecture.depth - 1 and not name.endswith(("key", "value"))
        total += outputs * inputs * (len(examples) if pooled else _tokens(batches))
    config = architecture.config
    return 4 * (total + config.vocab_size * config.hidden_size * sum(len(example.targets) for example in examples))


def compare(setting: Setting, repeats: int, tutorials: bool) -> dict[str, Any]:
    tuning, warm_up, *turns = setting.turns(2 + repeats)
    heats, chosen = _HEATS if tutorials else _HEATS[:1], _choose(setting, tuning, tutorials)
    chosen = {name: chosen[name] for name in ("silotune", *chain(*heats))}
    samples: dict[str, list[tuple[float, int]]] = {name: [] for name in chosen}
    ratios: dict[str, list[float]] = {name: [] for name in chosen}
    rates = []
    for heat in heats:
        with ExitStack() as stack:
            meter = stack.enter_context(_process())
            processes = {name: stack.enter_context(_process()) for name in ("silotune", *heat)}
            for name, process in processes.items():
                process.submit(_load, setting, chosen[name], warm_up).result()
            for turn in turns:
                rates.append(meter.submit(meters.product_rate, setting.device, setting.dtype).result())
                for name, process in processes.items():
                    samples[name].append(process.submit(_measure, setting, turn).result())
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
    batches = list(chain(*turns))
    operations = ours["tokens_per_s"] / _tokens(batches) * _operations(setting, batches)
    ours["share_of_product_rate"] = operations / ours["product_rate"]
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
    parser.add_argument("--tutorials", action="store_true", help="Also time the peers as their tutorials use them.")
    parser.add_argument("--models", type=Path, help="A folder that holds the models, by the last part of their ids.")
    arguments = parser.parse_args()
    multiprocessing.set_forkserver_preload(["opacus", "peft", "silotune.training.trainer"])
    compute = Compute(device=arguments.device, precision=arguments.precision)
    device = hardware.choose_device(compute)
    dtype = hardware.choose_dtype(compute, device)
    figures: dict[str, Any] = {"machine": meters.machine(device), "dtype": str(dtype), "workloads": {}}
    print(f"{figures['machine']}; {dtype}")
    for name in arguments.workloads:
        setting = Setting(WORKLOADS[name].at(arguments.models), arguments.data_root, compute)
        figures["workloads"][name] = compare(setting, arguments.repeats, arguments.tutorials)
        show(name, figures["workloads"][name])
        meters.save(arguments.json, figures)


if __name__ == "__main__":
    main()
