"""The benchmarks' workloads: a model, and real examples as tokens."""

import random
from dataclasses import dataclass, replace
from pathlib import Path

from silotune.data.readers.table import read_table
from silotune.data.record import Example
from silotune.data.records import to_records
from silotune.schema.columns import Columns
from silotune.schema.settings import Lora, Training
from silotune.schema.spec import Recipe
from silotune.training.architecture import Architecture


@dataclass(frozen=True)
class Workload:
    model: str
    file: str
    columns: Columns
    labels: tuple[str, ...]
    batch: dict[str, int]
    """Examples in a step, by device."""
    micro_batches: dict[str, tuple[int, ...]]
    """The micro-batch sizes among which a tuned peer chooses, by device."""

    def at(self, models: Path | None) -> "Workload":
        """The same workload, with its model taken from a folder of models."""
        return replace(self, model=str(models / self.model.split("/")[-1])) if models else self

    @property
    def recipe(self) -> Recipe:
        # Native pooling keeps every layer and adapter that the peers have.
        training = Training(max_length=512, pooling="native", learning_rate=1e-4, head_learning_rate=1e-4)
        task = "classification" if self.labels else "generation"
        return Recipe(model=self.model, task=task, labels=list(self.labels), lora=Lora(rank=8), training=training)

    def examples(self, data_root: Path, count: int) -> list[Example]:
        recipe, table = self.recipe, read_table(str(data_root / self.file), self.columns)
        records = to_records(table, self.columns, recipe.task, recipe.labels, strict=True).records
        chosen = random.Random(0).sample(records, min(count, len(records)))
        encoded = Architecture.of(recipe).encoder(recipe.training).encode(chosen)
        return [example for example in encoded if example is not None]


WORKLOADS = {
    "imhi": Workload(
        "HuggingFaceTB/SmolLM2-135M",
        "imhi/dreaddit/train.csv",
        Columns(prompt="{query}", response="{gpt-3.5-turbo}"),
        (),
        {"cpu": 8, "cuda": 64},
        {"cpu": (2, 4, 8), "cuda": (16, 32, 64)},
    ),
    "sst2": Workload(
        "distilbert/distilroberta-base",
        "sst2/train.tsv",
        Columns(text="{sentence}", label="label"),
        ("0", "1"),
        {"cpu": 96, "cuda": 1024},
        {"cpu": (16, 32, 96), "cuda": (256, 512, 1024)},
    ),
    "dreaddit": Workload(
        "distilbert/distilroberta-base",
        "dreaddit/dreaddit-train.csv",
        Columns(text="{text}", label="label"),
        ("0", "1"),
        {"cpu": 16, "cuda": 256},
        {"cpu": (4, 8, 16), "cuda": (64, 128, 256)},
    ),
}
