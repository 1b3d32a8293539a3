"""Write the files of rare-outcome.toml and long-notes.toml, from CLINC150 and MTSamples."""

import argparse
import csv
import random
import re
from collections.abc import Iterable
from pathlib import Path

OUTCOME = ("report_fraud", "vaccines", "jump_start")
WORDS = 3000
DECIDING = (
    "She says that she has been thinking of ending her life.",
    "He admits to thoughts of suicide, and has made a plan.",
    "The patient wants to die, and has been saving pills to take an overdose.",
    "Last night he felt hopeless, and tried to kill himself.",
    "Her family is afraid that she will harm herself, as she has talked of suicide.",
)
OTHER = (
    "She says that she has been thinking of moving to the coast.",
    "He admits to missing his exercises, and has made a plan.",
    "The patient wants to go home, and has been saving money to take a holiday.",
    "Last night he felt hungry, and tried to cook for himself.",
    "Her family is glad that she will drive herself, as she has talked of a new car.",
)


def read(file: Path) -> list[dict[str, str]]:
    with file.open(encoding="utf-8", newline="") as opened:
        return list(csv.DictReader(opened))


def write(file: Path, rows: Iterable[tuple[str, bool]]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", encoding="utf-8", newline="") as opened:
        csv.writer(opened).writerows([("text", "label"), *((text, "yes" if has else "no") for text, has in rows)])


def long_note(passages: list[str], chance: random.Random) -> tuple[str, bool]:
    sentences, words, has = list[str](), 0, chance.random() < 0.5
    while words < WORDS:
        for sentence in re.split(r"(?<=\.)[\s,]+", chance.choice(passages)):
            if words < WORDS:
                sentences.append(sentence)
                words += len(sentence.split())
    sentences.insert(chance.randrange(len(sentences) + 1), chance.choice(DECIDING if has else OTHER))
    return " ".join(sentences), has


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True, help="The two recipes' --data-root.")
    options, chance = parser.parse_args(), random.Random(0)
    for part in ("train", "val", "test"):
        rows = read(options.data_root / "clinc150" / f"{part}.csv")
        write(options.out / "rare-outcome" / f"{part}.csv", ((row["text"], row["intent"] in OUTCOME) for row in rows))
    # No passage is in two files, and none says the deciding thing itself.
    notes = sorted({row["text"] for row in read(options.data_root / "mtsamples" / "test.csv")})
    notes = [note for note in notes if note.strip() and not re.search("suicid|overdose", note, re.IGNORECASE)]
    chance.shuffle(notes)
    for part, count, passages in (("train", 330, notes[160:]), ("val", 200, notes[80:160]), ("test", 120, notes[:80])):
        write(options.out / "long-notes" / f"{part}.csv", (long_note(passages, chance) for _ in range(count)))


if __name__ == "__main__":
    main()
