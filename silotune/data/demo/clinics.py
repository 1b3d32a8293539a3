"""Three synthetic clinics for the demo. No patient, note or clinic here is real."""

import csv
import random
import re
from dataclasses import dataclass
from pathlib import Path

from silotune.data.demo import phrases

LABELS = ("routine", "urgent")
CLINICS = ("north", "harbour", "valley")

_TEST_PATIENTS = 150
_PUBLIC_PATIENTS = 150
_LABEL_NOISE = 0.06
_BORDERLINE = 0.2
_LEAST_WORDS = 22
_LONG_FORMS = re.compile(rf"\b({'|'.join(phrases.ABBREVIATIONS)})\b")

_README = """\
Everything in this folder is synthetic. Silotune assembled these triage notes at random from invented phrases.
No patient or clinic is real, about 6% of the labels are wrong on purpose, and nothing here is clinical guidance.

<clinic>.csv        training notes, one to four for each patient
<clinic>-test.csv   notes of other patients of that clinic
validation.csv      notes of yet other patients, which stand in for a public data set
"""


@dataclass(frozen=True)
class _Clinic:
    code: str
    patients: int
    urgent_rate: float
    ages: tuple[int, int]
    case_mix: tuple[int, ...]
    """Weights of `phrases.TOPICS`."""
    opening: str
    observations: str
    separator: str
    abbreviation_rate: float
    typo_rate: float


_CLINICS = (
    _Clinic(
        code="N",
        patients=620,
        urgent_rate=0.42,
        ages=(50, 92),
        case_mix=(5, 3, 4, 2, 1, 1),
        opening="{age}-year-old {person}, history of {history}",
        observations="pulse {pulse}, oxygen {oxygen}%, temperature {temperature}",
        separator=". ",
        abbreviation_rate=0.1,
        typo_rate=0.005,
    ),
    _Clinic(
        code="H",
        patients=540,
        urgent_rate=0.49,
        ages=(18, 66),
        case_mix=(1, 2, 2, 3, 6, 2),
        opening="{age}{sex}, PMH {history}",
        observations="HR {pulse} sats {oxygen} T {temperature}",
        separator="; ",
        abbreviation_rate=0.85,
        typo_rate=0.02,
    ),
    _Clinic(
        code="V",
        patients=470,
        urgent_rate=0.34,
        ages=(20, 85),
        case_mix=(1, 5, 1, 3, 2, 5),
        opening="saw {person} aged {age}, background {history}",
        observations="temp {temperature} pulse {pulse} O2 {oxygen}",
        separator=", ",
        abbreviation_rate=0.35,
        typo_rate=0.04,
    ),
)


def write_clinics(folder: Path, seed: int = 0) -> None:
    """Write each clinic's training and test file, and a validation file. The same seed gives the same bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    chance = random.Random(seed)
    for name, clinic in zip(CLINICS, _CLINICS, strict=True):
        ids = [f"SYN-{clinic.code}-{number + 1:04}" for number in range(clinic.patients + _TEST_PATIENTS)]
        _write(folder / f"{name}.csv", [(patient, clinic) for patient in ids[: clinic.patients]], chance)
        _write(folder / f"{name}-test.csv", [(patient, clinic) for patient in ids[clinic.patients :]], chance)
    public = [(f"SYN-P-{number + 1:04}", _CLINICS[number % len(_CLINICS)]) for number in range(_PUBLIC_PATIENTS)]
    _write(folder / "validation.csv", public, chance)
    (folder / "README.txt").write_text(_README, encoding="utf-8")


def _write(path: Path, patients: list[tuple[str, _Clinic]], chance: random.Random) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["patient_id", "note", "triage", "synthetic"])
        for patient, clinic in patients:
            sex, person = chance.choice([("F", "woman"), ("M", "man")])
            age, history = chance.randint(*clinic.ages), chance.choice(phrases.HISTORIES)
            opening = clinic.opening.format(age=age, sex=sex, person=person, history=history)
            for _ in range(chance.choices([1, 2, 3, 4], [4, 3, 2, 1])[0]):
                urgent = chance.random() < clinic.urgent_rate
                note = _styled([opening, *_visit(clinic, urgent, chance)], clinic, chance)
                writer.writerow([patient, note, LABELS[urgent != (chance.random() < _LABEL_NOISE)], "yes"])


def _visit(clinic: _Clinic, urgent: bool, chance: random.Random) -> list[str]:
    """A complaint, then the details in any order."""
    topic = chance.choices(list(phrases.TOPICS.values()), clinic.case_mix)[0]
    borderline = chance.random() < _BORDERLINE
    complaint = chance.choice(topic.borderline if borderline else topic.urgent if urgent else topic.routine)
    details = [
        chance.choice(options[LABELS[urgent] if chance.random() < telling else "either"])
        for options, telling in [(phrases.ONSETS, 0.3 if borderline else 0.6), (phrases.LOOKS, 0.7)]
    ]
    present, absent = chance.sample(topic.red_flags, 2)
    if urgent and chance.random() < 0.5:
        details.append(chance.choice(phrases.FINDINGS).format(present))
    contradicts = any(word[:5] in complaint for word in absent.split() if len(word) > 3)
    if chance.random() < (0.2 if urgent else 0.55) and not contradicts:
        details.append(chance.choice(phrases.DENIALS).format(absent))
    if borderline or chance.random() < 0.4:
        details.append(_observations(clinic, urgent and (borderline or chance.random() < 0.7), chance))
    for aside in chance.sample(phrases.ASIDES, 6):
        # The opening has at least three words.
        if len(" ".join([complaint, *details]).split()) + 3 < _LEAST_WORDS:
            details.append(aside)
    return [complaint, *chance.sample(details, len(details))]


def _observations(clinic: _Clinic, abnormal: bool, chance: random.Random) -> str:
    pulse, oxygen, tenths = ((108, 142), (86, 94), (368, 398)) if abnormal else ((58, 96), (95, 100), (362, 377))
    return clinic.observations.format(
        pulse=chance.randint(*pulse), oxygen=chance.randint(*oxygen), temperature=chance.randint(*tenths) / 10
    )


def _styled(parts: list[str], clinic: _Clinic, chance: random.Random) -> str:
    def abbreviated(found: re.Match[str]) -> str:
        return phrases.ABBREVIATIONS[found[0]] if chance.random() < clinic.abbreviation_rate else found[0]

    def mistyped(found: re.Match[str]) -> str:
        word = found[0]
        if chance.random() >= clinic.typo_rate:
            return word
        at = chance.randrange(1, len(word) - 1)
        return word[:at] + word[at + 1] + chance.choice([word[at], ""]) + word[at + 2 :]

    opening, *rest = (_LONG_FORMS.sub(abbreviated, part) for part in parts)
    parts = [opening, *(re.sub("[a-z]{4,}", mistyped, part) for part in rest)]
    if clinic.separator == ". ":
        parts = [part[0].upper() + part[1:] for part in parts]
    return clinic.separator.join(parts) + "."
