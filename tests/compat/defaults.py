"""Other defaults, as a later release might have them."""

from contextlib import contextmanager

import pytest
from pydantic import BaseModel

from silotune.schema.base import Strict
from silotune.schema.job import Job
from silotune.schema.settings import Lora, Server, Training
from silotune.schema.split import Cut, SplitTraining

LATER = {
    Job: {"rounds": 13, "seed": 5},
    Lora: {"rank": 5},
    Training: {"local_steps": 3, "learning_rate": 0.02, "head_learning_rate": 0.07},
    Server: {"evaluate_every": 3},
    Cut: {"back": 0},
    SplitTraining: {"epochs": 3, "warmup": 0.4},
}


def models(base=Strict):
    for model in base.__subclasses__():
        yield model
        yield from models(model)


def rebuild():
    """A model's schema holds copies of its fields' schemas, so all are dropped before any is built."""
    for model in set(models()):
        if "__pydantic_core_schema__" in vars(model):
            del model.__pydantic_core_schema__
    for model in set(models()):
        model.model_rebuild(force=True)


@contextmanager
def changed_defaults(changes):
    """`changes` is `{model: {key: default}}`. A table that is left out takes the new defaults too."""
    try:
        with pytest.MonkeyPatch.context() as patch:
            for model, defaults in changes.items():
                for key, value in defaults.items():
                    patch.setattr(model.model_fields[key], "default", value)
                    patch.setattr(model.model_fields[key], "default_factory", None)
            for field in (field for model in models() for field in model.model_fields.values()):
                if isinstance(field.default, BaseModel) and (new := changes.get(type(field.default))):
                    patch.setattr(field, "default", type(field.default).model_construct(set(), **new))
            rebuild()
            yield
    finally:
        rebuild()
