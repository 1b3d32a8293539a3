"""From hospitals' exports to a model that transformers loads, through the Python API.

python examples/files_to_model.py north.xlsx north-test.xlsx south.csv --out triage
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import silotune


def train(files: Sequence[Path], folder: Path, model: str | None = None, rounds: int = 10) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    proposal: silotune.InitResult = silotune.init(files, folder / "job.toml", model=model)
    print("Guessed:", *proposal.guesses, sep="\n  ")

    for name, found in silotune.check_job(proposal.job).files.items():
        print(f"{name}: {found.records:,} records, labels {found.labels}", *found.warnings, sep="\n  ")

    overrides = [f"rounds={rounds}"]
    for name, site in silotune.plan(proposal.job, overrides=overrides).sites.items():
        print(f"{name}: {site.steps} steps, {site.guarantee}")

    result: silotune.RunResult = silotune.run(proposal.job, overrides=overrides, out=folder / "run")
    print(f"Report: {result.report}")
    (prediction,) = silotune.predict(result.folder, ["Chest pain since the morning."])
    print(prediction.text or prediction.probabilities)
    return silotune.export(result.folder, folder / "model", merged=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    try:
        print(f"Model: {train(arguments.files, arguments.out, rounds=arguments.rounds)}")
    except silotune.InputError as error:
        parser.exit(2, f"Error: {error}\n")
