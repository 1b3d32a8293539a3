"""Small jobs on a task that a tiny random model can learn, and a federation of sites with files of their own."""

import csv
import random
from contextlib import contextmanager

import tomli_w
from flwr.app import Context, RecordDict

from silotune.client_app.app import app as client_app
from silotune.privacy.ledger import Ledger
from silotune.runtime.grid import LocalGrid, identity
from silotune.server_app.app import app as server_app

SIGNS = {"routine": ["mild", "well", "good", "rest"], "urgent": ["severe", "blood", "chest", "breath"]}
FILLER = ["the", "patient", "today", "has", "and", "note"]
SITES = ("north", "south", "east")


def write_notes(path, patients=40, seed=0, extra=()):
    chance = random.Random(f"{path.name}{seed}")
    rows = []
    for patient in range(patients):
        for _ in range(1 + patient % 2):
            label = chance.choice(list(SIGNS))
            words = chance.choices(SIGNS[label], k=4) + chance.choices(FILLER, k=chance.randrange(3, 7))
            chance.shuffle(words)
            fever = int(chance.random() < 0.5)
            note = " ".join(words + ["fever"] * 3 * fever)
            rows.append([f"{path.stem}-{patient}", note, label, int(label == "urgent"), fever])
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["patient", "note", "triage", "urgent", "fever"], *rows, *extra])


def merged(base, changes):
    result = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_tables else value
    return {key: value for key, value in result.items() if value is not None}


def write_toml(path, base, changes):
    path.write_text(tomli_w.dumps(merged(base, changes)))
    return path


def write_job(folder, model, /, sites=SITES[:2], patients=40, **changes):
    """A job with its sites' files. `changes` are merged in, and None removes a key; `site` holds [sites] changes."""
    for name in sites:
        write_notes(folder / f"{name}.csv", patients)
        write_notes(folder / f"{name}-test.csv", 30)
    write_notes(folder / "public.csv", 30)
    base = {
        "model": model,
        "labels": list(SIGNS),
        "rounds": 3,
        "data": {"text": "{note}", "label": "triage", "unit": "patient"},
        "lora": {"rank": 2},
        "training": {"local_steps": 2},
        "privacy": {"epsilon": 4.0},
        "sites": {name: {"train": f"{name}.csv", "test": f"{name}-test.csv"} for name in sites},
    }
    changes["sites"] = changes.pop("site", {})
    return write_toml(folder / "job.toml", base, changes)


def write_generation_job(folder, model, /, **changes):
    """Each answer is the note's triage."""
    base = {
        "task": "generation",
        "evaluation": {"max_new_tokens": 3, "answers": 20, "answer_labels": list(SIGNS)},
        "rounds": 2,
    }
    data = {"text": None, "label": None, "prompt": "{note}", "response": "{triage}"}
    return write_job(folder, model, labels=None, data=data, **merged(base, changes))


def write_hospital(folder, name, model, extra_rows=(), **changes):
    """A site as a hospital would set it up, with the strict default policy, except that it approves every job."""
    folder.mkdir(parents=True, exist_ok=True)
    write_notes(folder / "notes.csv", extra=extra_rows)
    write_notes(folder / "held-out.csv", 30)
    columns = {"text": "{note}", "label": "triage", "unit": "patient"}
    base = {
        "name": name,
        "policy": {"models": [model], "approval": "automatic"},
        "populations": {"ward": {"epsilon": 8.0}},
        "datasets": {
            "default": {"train": "notes.csv", "test": "held-out.csv", "population": "ward", "size": 50} | columns
        },
    }
    Ledger.create(folder / "ledger.sqlite")
    return write_toml(folder / "site.toml", base, changes)


def write_remote_job(folder, model, names, /, **changes):
    """A job for real sites, which names no files."""
    base = {
        "model": model,
        "labels": list(SIGNS),
        "rounds": 2,
        "lora": {"rank": 2},
        "training": {"local_steps": 2},
        "sites": {name: {"epsilon": 2.0} for name in names},
    }
    return write_toml(folder / "job.toml", base, changes)


class Federation(LocalGrid):
    """Keeps every message. `tamper(request, reply)` may return another reply, or None to lose it."""

    def __init__(self, site_files, tamper=lambda request, reply: reply):
        super().__init__(client_app, site_files)
        self.tamper, self.requests, self.replies = tamper, [], []

    def send_and_receive(self, messages, *, timeout=None):
        replies = []
        for message in messages:
            self.requests.append(message)
            replies += [self.tamper(message, reply) for reply in super().send_and_receive([message], timeout=timeout)]
        replies = [reply for reply in replies if reply is not None]
        self.replies += replies
        return replies

    def run_job(self, job, out, app=server_app, **config):
        with identity():
            app(self, Context(1, 1, {}, RecordDict(), {"job": str(job), "out": str(out), **config}))


@contextmanager
def federation(site_files):
    with identity():
        yield Federation(site_files)
