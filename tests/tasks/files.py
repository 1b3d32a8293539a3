"""Small files and jobs for each task, which a tiny random model can learn."""

import json
import random

from tests import jobs

FINDINGS, PEOPLE = ["cough", "rash", "fever"], ["man", "woman"]
CODES = {"R05": "cough", "R21": "rash", "R50.9": "fever"}
KINDS = {
    "entities": {"task": "entities", "labels": ["Finding", "Person"], "data": {"label": None, "spans": "spans"}},
    "regression": {"task": "regression", "labels": None, "range": [0, 40], "data": {"label": "days"}},
    "codes": {"task": "multi-label", "labels": list(CODES), "data": {"label": None, "codes": "codes"}},
    "whole": {
        "labels": ["routine", "urgent"],
        "training": {"keep": "all", "max_length": 16},
        "data": {"text": "{long}"},
    },
}


def note(chance, patient):
    words, spans = [], []
    for _ in range(chance.randrange(3, 8)):
        label, choices = chance.choice([(None, jobs.FILLER)] * 2 + [("Finding", FINDINGS), ("Person", PEOPLE)])
        start, word = sum(len(each) + 1 for each in words), chance.choice(choices)
        words.append(word)
        spans += [{"start": start, "end": start + len(word), "label": label}] if label else []
    long, urgent = chance.choices(jobs.FILLER, k=60), chance.random() < 0.5
    place = chance.randrange(20, 56)
    long[place : place + 4] = jobs.SIGNS["urgent"] if urgent else long[place : place + 4]
    return {
        "patient": patient,
        "note": " ".join(words),
        "spans": spans,
        "days": 5 + 30 * sum(word in FINDINGS for word in words) / len(words),
        "codes": ";".join(code for code, word in CODES.items() if word in words),
        "long": " ".join(long),
        "triage": "urgent" if urgent else "routine",
    }


def write_notes(path, rows):
    chance = random.Random(path.name)
    path.write_text("".join(json.dumps(note(chance, f"{path.stem}-{row}")) + "\n" for row in range(rows)))
    return path


def write_job(folder, model, kind, /, rows=120, sites=jobs.SITES, **changes):
    base = {
        "model": model,
        "data": {"text": "{note}", "label": "triage", "unit": "patient"},
        "lora": {"rank": 2, "layers": 1},
        "privacy": {"epsilon": 200.0},
        "sites": {name: {"train": f"{name}.jsonl", "test": f"{name}-test.jsonl"} for name in sites},
    }
    for name in sites:
        write_notes(folder / f"{name}.jsonl", rows)
        write_notes(folder / f"{name}-test.jsonl", 60)
    return jobs.write_toml(folder / "job.toml", jobs.merged(base, KINDS[kind]), changes)
