"""Answers, or running text. `data/generation.py` has its tokens, and `training/language.py` its loss."""

from collections.abc import Sequence

from silotune.tasks.base import Task


class Generation(Task):
    name = "generation"
    model_class, peft_type, pipeline = "CausalLM", "CAUSAL_LM", "text-generation"

    def squared_norm(self, supervised: Sequence[str]) -> float:
        return 0.0
