"""Train and attack the arms of docs/split-results.md. Run it again to go on; finished work is kept."""

import argparse
import csv
import sys
import time
from pathlib import Path

from silotune.api.split import changes, open_run, split_train
from silotune.api.split_using import split_attack
from silotune.errors import InputError, SilotuneError
from silotune.io.atomic import write_atomically
from silotune.io.files import load_json
from silotune.schema.split_run import Attacks, SplitSummary
from silotune.split.jobs import load_split_job, read_examples

SST2, COLA, WIKIDOC = "mixguard.toml", "mixguard-cola.toml", "mixguard-generation.toml"
SMOLLM = "mixguard-smollm.toml"
# Hiding the key can only matter where the messages cannot be read without it.
HEAVY = "defence.support_weight=2.0"
DENSE = ("defence.mixing=dense", "defence.sources=4", "defence.insertion=0.05")
ARMS = {
    "smollm-unsplit": (SMOLLM, "defence.mode=none"),
    "smollm-client-only": (SMOLLM, "defence.mode=client-only"),
    "smollm-mixguard": (SMOLLM,),
    "smollm-dense": (SMOLLM, *DENSE),
    "unsplit": (SST2, "defence.mode=none"),
    "mixguard": (SST2,),
    "client-only": (SST2, "defence.mode=client-only"),
    "heavy-supports": (SST2, HEAVY),
    "no-calibration": (SST2, "defence.calibration=false"),
    "naive-mixing": (SST2, "defence.mode=naive-mixing"),
    "activation-noise": (SST2, "defence.mode=activation-noise"),
    "wikidoc-unsplit": (WIKIDOC, "defence.mode=none"),
    "wikidoc-mixguard": (WIKIDOC,),
    "hardened-4": (SST2, "defence.mode=hardened", "defence.activation_noise=4.0"),
    "no-gradients": (SST2, HEAVY, "defence.send_gradients=false"),
    "decoys": (SST2, HEAVY, "defence.decoys=1.0"),
}
ONLY_BY_NAME = {
    "light-supports": (SST2, "defence.support_weight=0.1"),
    "hardened-8": (SST2, "defence.mode=hardened", "defence.activation_noise=8.0"),
    "cola-unsplit": (COLA, "defence.mode=none"),
    "cola-mixguard": (COLA,),
    "cola-no-insertion": (COLA, "defence.insertion=0"),
    "hardened-2": (SST2, "defence.mode=hardened", "defence.activation_noise=2.0"),
    "wikidoc-heavy-supports": (WIKIDOC, HEAVY),
    "denoised": (SST2, "defence.mode=denoised"),
    "gradient-noise": (SST2, "defence.mode=gradient-noise"),
}
EVERY_ARM = ARMS | ONLY_BY_NAME
# Nothing is sent, or the traffic is of the same kind as another arm's.
NOT_ATTACKED = (
    "client-only",
    "smollm-client-only",
    "no-calibration",
    "cola-unsplit",
    "cola-mixguard",
    "cola-no-insertion",
)


def results(folder: Path) -> tuple[SplitSummary | None, Attacks | None]:
    summary = load_json(folder / "summary.json", SplitSummary) if (folder / "summary.json").exists() else None
    attacks = load_json(folder / "attacks.json", Attacks) if (folder / "attacks.json").exists() else None
    return summary if summary and summary.status == "completed" else None, attacks


def write_supports(recipe: Path, options: argparse.Namespace) -> Path:
    """Text of the same domain that the attacker does not hold: every tenth row of SST-2 that is not trained on."""
    job, file = load_split_job(recipe, options.data_root, options.set), options.out.resolve() / "supports.txt"
    if not file.exists():
        trained = {example.record.text.strip() for example in read_examples(job).train}
        with Path(job.data.train).open(encoding="utf-8", newline="") as opened:
            texts = [row["sentence"] for row in csv.DictReader(opened, delimiter="\t", quoting=csv.QUOTE_NONE)]
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, "".join(f"{text}\n" for text in texts[::10] if text.strip() not in trained).encode())
    return file


def run(arm: str, options: argparse.Namespace) -> dict[str, float | None]:
    (name, *own), folder = EVERY_ARM[arm], options.out / arm
    recipe, overrides, (summary, attacks) = Path(__file__).with_name(name), [*own, *options.set], results(folder)
    if DENSE[0] in own:
        overrides.append(f"data.supports={write_supports(recipe, options)}")
    if not summary:
        summary = split_train(
            recipe,
            local=True,
            record=arm not in NOT_ATTACKED,
            data_root=options.data_root,
            overrides=overrides,
            out=folder,
            resume=(folder / "run.json").exists(),
        ).summary
    elif changed := changes(open_run(folder)[1], load_split_job(recipe, options.data_root, overrides)):
        raise InputError(f"{folder} was trained with another `{changed[0]}`. Remove it, or choose another --out.")
    if arm not in NOT_ATTACKED and not attacks and not options.no_attacks:
        attacks = split_attack(folder, searches=options.searches)
    figures = (summary.metrics.measured() if summary.metrics else {}) | {"matthews": summary.matthews}
    if attacks:
        figures |= {f"attack {name}": value for name, value in attacks.rouge_l.items()}
        figures |= {f"unmixed {name}": value for name, value in attacks.unmixed.items()}
        figures |= {"labels inferred": attacks.labels.accuracy if attacks.labels else None}
    return figures


def plot(out: Path, picture: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for at, arm in enumerate(arm for arm, (recipe, *_) in EVERY_ARM.items() if recipe == SST2):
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
    picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(picture, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arms", nargs="*", help=f"Default: {', '.join(ARMS)}. By name: {', '.join(ONLY_BY_NAME)}.")
    parser.add_argument("--data-root", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/mixguard-study"))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="For every arm.")
    parser.add_argument("--searches", type=int, default=12, help="How many rows to run the slow attacks on.")
    parser.add_argument("--no-attacks", action="store_true")
    parser.add_argument("--plot", type=Path, help="Draw accuracy against the strongest attack here.")
    options, failed = parser.parse_args(), []
    if unknown := set(options.arms) - EVERY_ARM.keys():
        parser.error(f"There is no arm {min(unknown)}.")
    for arm in options.arms or ARMS:
        began = time.process_time()
        try:
            figures = [f"{name} {value:.3f}" for name, value in run(arm, options).items() if value is not None]
        except SilotuneError as error:
            failed.append(arm)
            figures = [f"failed: {error}"]
        print(f"{arm} ({time.process_time() - began:.0f} processor seconds):", ", ".join(figures), flush=True)
    if options.plot:
        plot(options.out, options.plot)
    if failed:
        sys.exit(f"These arms failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
