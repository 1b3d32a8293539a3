"""Train and attack the arms of docs/split-results.md. Run it again to go on; finished work is kept."""

import argparse
from pathlib import Path

from silotune.api.split import split_train
from silotune.api.split_using import split_attack
from silotune.schema.files import load_json
from silotune.schema.split_run import Attacks, SplitSummary

SST2, COLA, WIKIDOC = "mixguard.toml", "mixguard-cola.toml", "mixguard-generation.toml"
ARMS = {
    "unsplit": (SST2, "defence.mode=none"),
    "mixguard": (SST2,),
    "client-only": (SST2, "defence.mode=client-only"),
    "no-calibration": (SST2, "defence.calibration=false"),
    "naive-mixing": (SST2, "defence.mode=naive-mixing"),
    "activation-noise": (SST2, "defence.mode=activation-noise"),
    "denoised": (SST2, "defence.mode=denoised"),
    "gradient-noise": (SST2, "defence.mode=gradient-noise"),
    "heavy-supports": (SST2, "defence.support_weight=2.0"),
    "decoys": (SST2, "defence.decoys=1.0"),
    "no-gradients": (SST2, "defence.send_gradients=false"),
    "hardened": (SST2, "defence.mode=hardened"),
    "cola-unsplit": (COLA, "defence.mode=none"),
    "cola-mixguard": (COLA,),
    "wikidoc-unsplit": (WIKIDOC, "defence.mode=none"),
    "wikidoc-mixguard": (WIKIDOC,),
}


def results(folder: Path) -> tuple[SplitSummary | None, Attacks | None]:
    summary = load_json(folder / "summary.json", SplitSummary) if (folder / "summary.json").exists() else None
    attacks = load_json(folder / "attacks.json", Attacks) if (folder / "attacks.json").exists() else None
    return summary if summary and summary.status == "completed" else None, attacks


def plot(out: Path, picture: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for at, arm in enumerate(arm for arm in ARMS if ARMS[arm][0] == SST2):
        summary, attacks = results(out / arm)
        if not (summary and summary.metrics and (accuracy := summary.metrics.accuracy)):
            continue
        if not summary.defence.uses_trunk:
            axes.axhline(accuracy, color="#777777", linestyle="--", label=f"{arm} (sends nothing)")
        elif attacks:
            low, high = summary.metrics.intervals["accuracy"]
            bars = [[accuracy - low], [high - accuracy]]
            axes.errorbar(attacks.strongest[1], accuracy, bars, fmt="os^DvP"[at % 6], elinewidth=0.6, label=arm)
    axes.set(xlabel="ROUGE-L of the strongest attack", ylabel="SST-2 accuracy", xlim=(0, 1.03))
    figure.legend(loc="outside right center", frameon=False, fontsize=8)
    figure.savefig(picture, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arms", nargs="*", help=f"Default: all of {', '.join(ARMS)}.")
    parser.add_argument("--data-root", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/mixguard-study"))
    parser.add_argument("--no-attacks", action="store_true")
    parser.add_argument("--plot", type=Path, help="Draw accuracy against the strongest attack here.")
    options = parser.parse_args()
    if unknown := set(options.arms) - ARMS.keys():
        parser.error(f"There is no arm {min(unknown)}.")
    for arm in options.arms or ARMS:
        (recipe, *overrides), folder = ARMS[arm], options.out / arm
        summary, attacks = results(folder)
        attacked = recipe != COLA and arm != "client-only"
        if not summary:
            summary = split_train(
                Path(__file__).with_name(recipe),
                local=True,
                record=attacked,
                data_root=options.data_root,
                overrides=overrides,
                out=folder,
                resume=(folder / "run.json").exists(),
            ).summary
        if attacked and not attacks and not options.no_attacks:
            attacks = split_attack(folder)
        figures = (summary.metrics.measured() if summary.metrics else {}) | {"matthews": summary.matthews}
        figures |= {f"attack {name}": value for name, value in (attacks.rouge_l if attacks else {}).items()}
        print(
            arm, *(f"{name} {value:.3f}" for name, value in figures.items() if value is not None), sep=", ", flush=True
        )
    if options.plot:
        plot(options.out, options.plot)


if __name__ == "__main__":
    main()
