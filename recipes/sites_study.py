"""Accuracy against the number of sites, for docs/sites.png. Run it again to go on; finished work is kept."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

import silotune
from silotune.schema.study import MEAN

RECIPE = Path(__file__).with_name("clinc150.toml")
RECORDS = 15_000
ARMS = {
    "job": ("Together, shared noise", "#1b6ca8", "-"),
    "own-noise": ("Together, each site's own noise", "#d9822b", "-"),
    "alone-non-private": ("Alone, no privacy", "#666666", "--"),
}


def measure(sites: int, options: argparse.Namespace) -> dict[str, list[float]]:
    """The sites together train only the head, which is quick. One site with its share of the records stands for those
    alone: it trains the adapters too, and is scored on the whole test file."""
    together = [f"split.sites={sites}", "training.mode=head", 'compare.arms=["job", "own-noise"]']
    alone = ["split.sites=1", f"sites.site-1.max_train_units={RECORDS // sites}", "privacy.mechanism=dp-sgd"]
    found = {}
    for name, overrides in {
        "together": [*together, f"compare.seeds={options.seeds}"],
        "alone": [*alone, 'compare.arms=["alone-non-private"]'],
    }.items():
        out, overrides = options.out / f"{sites}-{name}", [*overrides, "server.evaluate_every=0", "compare.epsilons=[]"]
        result = silotune.compare(RECIPE, data_root=options.data_root, overrides=overrides, out=out)
        found |= {name: arm.figures[MEAN]["accuracy"].seeds for name, arm in result.comparison.arms.items()}
    print(sites, {name: [round(score, 3) for score in scores] for name, scores in found.items()}, flush=True)
    return found


def draw(results: dict[int, dict[str, list[float]]], file: Path) -> None:
    figure = Figure(figsize=(7.2, 3.6), layout="constrained")
    axes, counts = figure.subplots(), sorted(results)
    for arm, (label, colour, style) in ARMS.items():
        means = [sum(results[count][arm]) / len(results[count][arm]) for count in counts]
        axes.plot(counts, means, style, marker="o", color=colour, label=label)
    axes.set(xscale="log", xlabel="Sites, which hold 15,000 records between them", ylabel="Accuracy")
    axes.set_title("150 intents, at epsilon 3 for each record", loc="left")
    axes.set_xticks(counts, [str(count) for count in counts])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(file, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/sites-study"))
    parser.add_argument("--sites", type=int, nargs="+", default=[3, 10, 30])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    results = {sites: measure(sites, options) for sites in options.sites}
    (options.out / "sites.json").write_text(json.dumps(results, indent=2))
    draw(results, options.out / "sites.png")


if __name__ == "__main__":
    main()
