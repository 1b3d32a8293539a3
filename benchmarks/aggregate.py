"""FedPower's work at the server in one round: in factored form, and on the dense products.

Both take the same updates to the same rank, in float64, with the same block and number of iterations. The dense side
forms the whole mean in one matrix product. A model's layers are all alike, so a few are timed and the rest are counted.
The growth with the sites is timed twice: for sites that began from one adapter, as in a run, and for the worst case of
unrelated ones, where no single step can be shown to be enough.
With --data-root, a real run also shows the server's share of a round.
"""

import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import meters
import numpy as np
import torch

import silotune
from silotune.protocol.update import Update
from silotune.server_app.folder import RunFolder
from silotune.strategies.adapters import adapter, as_weights, layers, mean_product
from silotune.strategies.fedpower import refactored_mean
from silotune.strategies.lowrank import ITERATIONS, OVERSAMPLING, Product, orthonormal
from silotune.training.architecture import Weights

RANK, SITES, TURNS = 8, 6, 5
COUNTS = (6, 12, 24, 36, 48, 60)
MODELS = {
    "roberta-large": (24, 2, [(1024, 1024)] * 4 + [(4096, 1024), (1024, 4096)]),
    "llama-7b": (32, 1, [(4096, 4096)] * 4 + [(11008, 4096)] * 2 + [(4096, 11008)]),
}
"""The layers, how many of them are timed, and the shapes of one layer's linear maps."""

Way = Callable[[Weights, Sequence[Update]], Weights]


def round_of(shapes: Sequence[tuple[int, int]], sites: int) -> tuple[Weights, list[Update]]:
    generator = np.random.default_rng(0)

    def draw(size: float) -> Weights:
        drawn: Weights = {}
        for at, (outputs, inputs) in enumerate(shapes):
            left, right = (size * generator.standard_normal(shape) for shape in ((outputs, RANK), (RANK, inputs)))
            drawn |= as_weights(str(at), Product(left, right))
        return drawn

    return draw(0.02), [Update(draw(0.01), int(generator.integers(500, 5000)), []) for _ in range(sites)]


def dense_mean(weights: Weights, updates: Sequence[Update]) -> Weights:
    result: Weights = {}
    for layer in layers(weights):
        factors = mean_product(weights, updates, layer)
        matrix = factors.left @ factors.right
        basis = np.random.default_rng(0).standard_normal((matrix.shape[1], OVERSAMPLING * RANK))
        for _ in range(ITERATIONS):
            basis = orthonormal(((matrix @ basis).T @ matrix).T)
        along = matrix @ basis
        best = np.linalg.eigh(along.T @ along)[1][:, -RANK:]
        result |= as_weights(layer, Product(along @ best, (basis @ best).T))
    return result


def error(result: Weights, weights: Weights, updates: Sequence[Update]) -> float:
    """Of the first layer, as a multiple of the truncated SVD's."""
    mean, found = mean_product(weights, updates, "0"), adapter(result, "0")
    values = np.linalg.svd(np.linalg.qr(mean.left)[1] @ np.linalg.qr(mean.right.T)[1].T, compute_uv=False)
    return float(np.linalg.norm(mean.left @ mean.right - found.left @ found.right) / np.linalg.norm(values[RANK:]))


def seconds(way: Way, weights: Weights, updates: Sequence[Update]) -> float:
    return meters.seconds(lambda: way(weights, updates), torch.device("cpu"))


def workload(depth: int, timed: int, shapes: list[tuple[int, int]]) -> dict[str, Any]:
    weights, updates = round_of(shapes * timed, COUNTS[-1])
    few, ways = updates[:SITES], {"dense": dense_mean, "factored": refactored_mean}
    figures: dict[str, Any] = {f"{name}_error": error(way(weights, few), weights, few) for name, way in ways.items()}
    turns = [[seconds(way, weights, few) * depth / timed for way in ways.values()] for _ in range(TURNS)]
    unrelated = {name: np.zeros_like(value) for name, value in weights.items()}

    def growth(start: Weights, counts: Sequence[int]) -> dict[int, float]:
        times = [[seconds(refactored_mean, start, updates[:n]) * depth / timed for n in counts] for _ in range(TURNS)]
        return dict(zip(counts, np.median(times, axis=0).tolist(), strict=True))

    return figures | {
        "layers_timed": timed,
        "dense_s": statistics.median(dense for dense, _ in turns),
        "factored_s": statistics.median(factored for _, factored in turns),
        "factored_s_by_sites": growth(weights, COUNTS),
        "unrelated_s_by_sites": growth(unrelated, (COUNTS[0], COUNTS[-1])),
        "most_sites_error": error(refactored_mean(weights, updates), weights, updates),
    }


def real_run(data_root: Path) -> dict[str, float]:
    """The second round, since the first also reads the files."""
    recipe = Path(__file__).parents[1] / "recipes/fedpower.toml"
    with tempfile.TemporaryDirectory() as folder:
        overrides = ["rounds=2", "strategy=fedpower", "server.evaluate_every=0"]
        run = silotune.run(recipe, data_root=data_root, overrides=overrides, out=folder)
        last = RunFolder(run.folder).history()[-1]
    assert last.server_seconds is not None
    return {"round_s": last.seconds, "server_s": last.server_seconds, "share": last.server_seconds / last.seconds}


def main() -> None:
    arguments = meters.parser(__doc__, needs_data=False).parse_args()
    figures: dict[str, Any] = {"machine": meters.machine(torch.device("cpu")), "workloads": {}}
    print(f"{figures['machine']}; rank {RANK} on every linear layer, {SITES} sites")
    print(f"{'':14}{'dense s':>9}{'factored s':>12}{'faster':>8}{'error / SVD':>13}   factored s, by sites")
    for name, model in MODELS.items():
        figures["workloads"][name] = found = workload(*model)
        growth = ", ".join(f"{count}: {time:.2f}" for count, time in found["factored_s_by_sites"].items())
        print(
            f"{name:14}{found['dense_s']:9.2f}{found['factored_s']:12.3f}{found['dense_s'] / found['factored_s']:7.0f}x"
            f"{found['factored_error']:13.5f}   {growth}"
        )
        for case in ("factored", "unrelated"):
            few, many = (found[f"{case}_s_by_sites"][count] for count in (COUNTS[0], COUNTS[-1]))
            note = f", at an error of {found['most_sites_error']:.5f}" if case == "factored" else " if unrelated"
            print(f"{'':14}{COUNTS[-1]} sites take {many:.2f} s, {many / few:.1f} times as long as {COUNTS[0]}{note}")
    if arguments.data_root:
        figures["run"] = run = real_run(arguments.data_root)
        print(f"A real round takes {run['round_s']:.1f} s, and the server {run['server_s']:.3f} s: {run['share']:.2%}")
    meters.save(arguments.json, figures)


if __name__ == "__main__":
    main()
