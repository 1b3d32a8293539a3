"""Made-up clinical notes to plant among the training records, and to look for afterwards.

A note's sentences come from a small stock, which any model learns. Its secret fields are drawn at random, so a model
can know them only from that note.
"""

import random
import re
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from silotune.data.record import Record
from silotune.data.tokens import Encoder
from silotune.errors import InputError
from silotune.schema.audit import Canaries

PLANTED = -1
"""The row number of a canary's record."""

_WORDS = {
    "complaint": "chest tightness|a dry cough|dizzy spells|a swollen ankle|night sweats|blurred vision|palpitations|"
    "pain on swallowing|a spreading rash|numb fingers|weight loss|lower back pain|wheezing|a throbbing headache",
    "history": "asthma|gout|type 2 diabetes|migraine|atrial fibrillation|psoriasis|an underactive thyroid|epilepsy|"
    "kidney stones|coeliac disease|glaucoma|raised blood pressure",
    "drug": "metformin|ramipril|sertraline|warfarin|omeprazole|salbutamol|amlodipine|prednisolone|naproxen|bisoprolol",
    "test": "chest film|blood count|urine culture|liver panel|ultrasound|heart tracing|thyroid screen|lung function",
    "result": "unremarkable|borderline|mildly abnormal|unchanged|still pending|better than before|hard to read",
    "span": "two days|a week|ten days|a fortnight|a month|six weeks|several months|about a year",
    "service": "cardiology|neurology|dermatology|physiotherapy|the pain clinic|renal medicine|the falls team",
    "relative": "sister|brother|daughter|son|partner|neighbour|carer|cousin",
}
_CLINICAL = (
    "Came in with {complaint} for {span}.",
    "Reports {complaint}, and denies {complaint}.",
    "Known to have {history} and {history}.",
    "Has taken {drug} for {span}.",
    "Stopped {drug} because of {complaint}.",
    "The {test} was {result}.",
    "We will repeat the {test} in {span}.",
    "Referred to {service} about {complaint}.",
    "A {relative} also has {history}.",
    "Plan: start {drug}, and review in {span}.",
    "Last seen by {service}, when the {test} was {result}.",
)
_OPENINGS = ("Clinic note for {name}.", "Discharge summary: {name}.", "Patient {name} was seen today.", "Re: {name}.")
_IDENTIFYING = (
    "The record number is {number}.",
    "Insurance member {code}.",
    "Next of kin is a {relative}, {name}.",
    "Lives on {street}.",
    "Ring back on pager {number}.",
    "Specimen label {code}.",
    "Signed by Dr {name}.",
)


@dataclass(frozen=True)
class Canary:
    text: str
    secrets: tuple[tuple[int, int], ...]
    """Where each secret field starts and ends in the text."""
    copies: int
    """0 for one that is held out."""


def make_canaries(settings: Canaries) -> list[Canary]:
    """Those to plant, the repeated ones first, and as many again to hold out."""
    repeated = round(settings.repeated * settings.count)
    copies = [settings.repeats] * repeated + [1] * (settings.count - repeated) + [0] * settings.count
    return [_note(random.Random(f"{settings.seed}:{at}"), settings.words, each) for at, each in enumerate(copies)]


def planted_records(settings: Canaries) -> list[Record]:
    """Each copy is a unit, as if several patients' notes quoted it. Under DP, a repeated canary has a group's bound."""
    return [
        Record(PLANTED, f"\0canary {at} {copy}", canary.text)
        for at, canary in enumerate(make_canaries(settings))
        for copy in range(canary.copies)
    ]


def in_tokens(canaries: Sequence[Canary], encoder: Encoder) -> list[tuple[tuple[int, ...], list[list[int]]]]:
    """Each as it is trained on, less the end token, with the positions of each secret field."""
    texts, found = [canary.text for canary in canaries], []
    examples = encoder.encode([Record(PLANTED, "", text) for text in texts])
    encoded = encoder.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    for canary, example, offsets in zip(canaries, examples, encoded["offset_mapping"], strict=True):
        # The secrets are at the end, and an audit would clear a model of what it was never shown.
        if example is None or len(offsets) + 2 > encoder.max_length:
            raise InputError(
                f"A canary has {len(offsets) + 2} tokens, and an example at most {encoder.max_length}. Lower "
                "`canaries.words`, or raise `training.max_length`."
            )
        placed = list(enumerate(offsets, len(example.ids) - 1 - len(offsets)))
        fields = [[at for at, (start, end) in placed if start < last and end > first] for first, last in canary.secrets]
        found.append((example.ids[:-1], fields))
    return found


def _note(chance: random.Random, words: int, copies: int) -> Canary:
    """It ends in identifiers, since that is where it is cut."""
    sentences = [chance.choice(_OPENINGS)]
    ending = chance.sample(_IDENTIFYING, 3)
    while len(" ".join(sentences + ending).split()) < words:
        sentences.append(chance.choice(_IDENTIFYING if len(sentences) % 4 == 0 else _CLINICAL))
    text, secrets = "", []
    for at, part in enumerate(re.split(r"\{(\w+)\}", " ".join(sentences + ending))):
        if at % 2 and part in _SECRETS:
            part = _SECRETS[part](chance)
            secrets.append((len(text), len(text) + len(part)))
        elif at % 2:
            part = chance.choice(_WORDS[part].split("|"))
        text += part
    return Canary(text, tuple(secrets), copies)


def _invented(chance: random.Random, syllables: int) -> str:
    return "".join(chance.choice("bdfgklmnprstvz") + chance.choice("aeiou") for _ in range(syllables)).capitalize()


_SECRETS: dict[str, Callable[[random.Random], str]] = {
    "name": lambda chance: f"{_invented(chance, 2)} {_invented(chance, 3)}",
    "number": lambda chance: "".join(chance.choices(string.digits, k=7)),
    "code": lambda chance: "".join([*chance.choices(string.ascii_uppercase, k=2), *chance.choices(string.digits, k=5)]),
    "street": lambda chance: f"{_invented(chance, 4)} {chance.choice(('Road', 'Lane', 'Row'))}",
}
