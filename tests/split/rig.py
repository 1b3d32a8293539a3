"""Tiny split jobs, and real servers for them on loopback."""

import csv
import random
from contextlib import contextmanager
from pathlib import Path

import tomli_w
import torch

from silotune.schema.settings import Compute
from silotune.schema.split import Cut
from silotune.schema.split_run import Limits
from silotune.split.client import Client
from silotune.split.jobs import load_split_job
from silotune.split.link import Link
from silotune.split.server import Access, serving
from tests.tiny import WORDS

FP32 = Compute(device="cpu", precision="fp32")
RUN = "a" * 32


def sentence(chooser, least=4, most=10):
    return " ".join(chooser.choices(WORDS, k=chooser.randint(least, most)))


def write_job(folder, model, task="classification", rows=24, **tables):
    """A note is urgent if it ends in `severe`."""
    folder, chooser = Path(folder), random.Random(0)
    folder.mkdir(exist_ok=True)
    for name, count in (("train", rows), ("test", 12)):
        with (folder / f"{name}.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["text", "label", "urgent", "answer"])
            for row in range(count):
                note = f"{sentence(chooser)} {('mild', 'severe')[row % 2]}"
                writer.writerow([note, ("no", "yes")[row % 2], row % 2, sentence(chooser)])
    (folder / "public.txt").write_text("\n".join(sentence(chooser) for _ in range(300)))
    columns = {
        "classification": {"text": "{text}", "label": "label"},
        "multi-label": {"text": "{text}", "labels": ["urgent"]},
        "generation": {"prompt": "{text}", "response": "{answer}"},
    }[task]
    job = {
        "model": model,
        "task": task,
        "labels": {"classification": ["no", "yes"], "multi-label": ["urgent"], "generation": []}[task],
        "data": {"train": "train.csv", "test": "test.csv", "public": "public.txt", **columns},
        "defence": {"mode": "none", "calibration_tokens": 512},
        "training": {"batch_size": 6, "micro_batch_size": 2, "learning_rate": 0.01, "head_learning_rate": 0.02},
        "server": {"patience": 0.0},
        "compute": {"device": "cpu", "precision": "fp32"},
    }
    for name, table in tables.items():
        job[name] = job.get(name, {}) | table
    (folder / "job.toml").write_text(tomli_w.dumps(job))
    return folder / "job.toml"


def server(model, state, access=None, cut=None, **limits):
    return serving(model, cut or Cut(), Path(state), access or Access(), Limits(**limits), FP32)


@contextmanager
def client_of(job_file, address, *overrides, run=RUN, token=None, stream=None):
    job = load_split_job(job_file, overrides=[f"server.address={address}", *overrides])
    link = Link(job.server, token)
    try:
        client = Client(job, link, stream)
        client.open(run)
        yield client
    finally:
        link.close()


def randomise(client):
    """New adapters change nothing and a new head passes no gradient, which would hide mistakes."""
    generator = torch.Generator().manual_seed(1)
    size = 0.01 if client.architecture.full else 0.1
    for tensor in (client.tuning.tensors | client.head.tensors).values():
        tensor.data = size * torch.randn(tensor.shape, generator=generator)
    for name, shape in client.trunk_shapes().items():
        client.link.upload(name, size * torch.randn(shape, generator=generator))
