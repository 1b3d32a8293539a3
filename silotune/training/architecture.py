"""Which tensors a job trains, worked out from the model's configuration without loading its weights."""

import math
import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from silotune.data.prompt import Prompt
from silotune.data.tokens import Encoder
from silotune.errors import InputError, nearest
from silotune.schema.settings import Scales, Training
from silotune.schema.spec import Recipe
from silotune.schema.tasks import TaskName, Traits, traits_of
from silotune.training import hub
from silotune.training.pooling import APPENDS_POOLING, fixed_modules, fixed_weights, pooling_layer
from silotune.training.stacks.bert import ENCODERS

Weights = dict[str, np.ndarray]
"""The trainable tensors in fp32, under PEFT's names less its `base_model.model.` prefix. Under full fine-tuning they
are changes to the model's own weights, under those weights' names."""
Kind = Literal["a", "b", "head", "change"]
WORD_CHANGES = "word_changes"
"""Under label words, the head: what is added to those words' rows of the output layer."""
RANGE_GAIN = 0.15
"""In a regression, the share of half the range that counts as a logit of 1, so that a classifier's steps suit it."""


@dataclass(frozen=True)
class Slot:
    """One trainable tensor, and its place in the flat vector of all of them."""

    name: str
    module: str
    kind: Kind
    layer: int
    shape: tuple[int, ...]
    span: slice
    gain: float = 1.0
    """A head is trained in coordinates in which its outputs are divided by this."""


@dataclass(frozen=True)
class Architecture:
    source: str
    task: TaskName
    labels: int
    """The head's outputs."""
    rank: int
    scaling: float
    targets: tuple[str, ...] | None
    top_layers: int | None
    head_only: bool
    may_pool_mean: bool
    full: bool = False
    template: str | None = None
    """The prompt, under label words."""
    words: tuple[tuple[str, str], ...] = ()
    """Each label, in order, with its word."""
    range: tuple[float, ...] = ()

    @staticmethod
    def of(recipe: Recipe, source: str | None = None) -> "Architecture":
        """`source` is the id or folder to load, where that is not the name in the job."""
        lora, training, worded = recipe.lora, recipe.training, recipe.label_words
        targets = tuple(lora.target_modules) if lora.target_modules else None
        shape = (lora.rank, lora.scaling, targets, lora.layers, training.mode == "head")
        architecture = Architecture(
            source or recipe.model,
            recipe.task,
            len(recipe.outputs),
            *shape,
            may_pool_mean=training.pooling == "auto" and not worded and not recipe.traits.per_token,
            full=training.mode == "full",
            template=worded.prompt if worded else None,
            words=tuple((label, worded.words[label]) for label in recipe.labels) if worded else (),
            range=tuple(recipe.range or ()),
        )
        return _shared(architecture)

    @cached_property
    def config(self) -> Any:
        config = hub.load_config(self.source, self.task, self.labels)
        # A causal classifier finds a text's end by this id, so a stock tokenizer must be able to pad with it.
        if not hub.is_masked(config) and config.pad_token_id not in _special_ids(self.tokenizer):
            config.pad_token_id = config.get_text_config().pad_token_id = self.tokenizer.pad_token_id
        if _pools_mean(config, self.may_pool_mean) and config.model_type in APPENDS_POOLING:
            config.num_hidden_layers += 1
        return config

    @property
    def traits(self) -> Traits:
        return traits_of(self.task)

    @property
    def form(self) -> hub.Form:
        if not self.words:
            return self.task
        return "fill-mask" if hub.is_masked(self.config) else "generation"

    @cached_property
    def skeleton(self) -> Any:
        return hub.skeleton(self.source, self.config, self.form)

    @cached_property
    def prompt(self) -> Prompt | None:
        if self.template is None:
            return None
        prompt = Prompt(self.tokenizer, self.template, self.words, masked=self.form == "fill-mask")
        if (last := max(prompt.fixed + prompt.words)) >= self.config.get_text_config().vocab_size:
            token = self.tokenizer.convert_ids_to_tokens(last)
            raise InputError(f"[label_words] uses {token!r}, which the tokenizer has but the model lacks. Replace it.")
        return prompt

    @property
    def tokenizer(self) -> Any:
        return hub.load_tokenizer(self.source)

    @property
    def mean_pooling(self) -> bool:
        return _pools_mean(self.config, self.may_pool_mean)

    @property
    def appends_pooling(self) -> bool:
        return self.mean_pooling and self.config.model_type in APPENDS_POOLING

    @cached_property
    def head(self) -> str | None:
        """The linear layer that gives the class scores."""
        if self.traits.generates:
            return None
        if self.words:
            return self._output_layer()
        inside = f"{self.skeleton.base_model_prefix}."
        for name, module in reversed(list(self.skeleton.named_modules())):
            if (
                isinstance(module, torch.nn.Linear)
                and module.out_features == self.labels
                and not name.startswith(inside)
            ):
                return name
        raise InputError(f"The {self.config.model_type} classifier does not end in a linear layer. Use another model.")

    def _output_layer(self) -> str:
        output, size = self.skeleton.get_output_embeddings(), self.config.get_text_config().vocab_size
        if not isinstance(output, torch.nn.Linear) or output.out_features != size:
            raise InputError(
                f"The {self.config.model_type} model does not score its words with one linear layer, which label words "
                "need. Use another model, or remove [label_words]."
            )
        return next(name for name, module in self.skeleton.named_modules() if module is output)

    @cached_property
    def head_tensors(self) -> frozenset[str]:
        return frozenset(slot.name for slot in self.slots if slot.kind == "head")

    @property
    def head_inputs(self) -> int:
        return next(slot.shape[1] for slot in self.slots if slot.kind == "head")

    @cached_property
    def fixed_modules(self) -> dict[str, float]:
        return fixed_modules(self.skeleton, self.head, self.mean_pooling) if self.head and not self.words else {}

    def fixed_weights(self) -> dict[str, torch.Tensor]:
        return fixed_weights(self.skeleton, self.fixed_modules)

    def reads_text(self, name: str) -> bool:
        """Whether text reaches this module or weight. In a model that also takes images or sound, not all do."""
        return not f"{name}.".startswith(self._other_parts)

    @cached_property
    def _other_parts(self) -> tuple[str, ...]:
        """All that lies beside the language model, within the base model."""
        if self.config.get_text_config() is self.config:
            return ()
        base, text = self.skeleton.base_model, self.skeleton.get_decoder()
        parts = dict(base.named_children())
        prefix = "" if base is self.skeleton else f"{self.skeleton.base_model_prefix}."
        if text not in parts.values():
            return ()
        own = (text, self.skeleton.get_output_embeddings())
        return tuple(f"{prefix}{name}." for name, module in parts.items() if module not in own)

    @cached_property
    def linears(self) -> dict[str, int]:
        """The linear layers that could take an adapter, each with its depth."""
        found = {}
        for name, module in self.skeleton.named_modules():
            depth = re.search(r"\.(\d+)\.", name)
            if isinstance(module, torch.nn.Linear | Conv1D) and depth and self.reads_text(name):
                found[name] = int(depth[1])
        pooling = max(found.values()) if self.mean_pooling else None
        return {name: depth for name, depth in found.items() if depth != pooling}

    @cached_property
    def adapted(self) -> dict[str, int]:
        if self.head_only or self.full:
            return {}
        if not self.linears:
            raise InputError(f"The {self.config.model_type} model has no linear layers to adapt. Use another model.")
        endings = sorted({name.split(".")[-1] for name in self.linears})
        for target in self.targets or ():
            if not any(_ends_with(name, target) for name in self.linears):
                fix = f"Did you mean '{guess}'?" if (guess := nearest(target, endings)) else f"It has {endings}."
                raise InputError(f"`lora.target_modules` names '{target}', but the model has no such layer. {fix}")
        lowest = self.depth - (self.top_layers or self.depth)
        chosen = {
            name: depth
            for name, depth in self.linears.items()
            if depth >= lowest and (not self.targets or any(_ends_with(name, target) for target in self.targets))
        }
        if not chosen:
            raise InputError("No layer matches both `lora.target_modules` and `lora.layers`. Widen one of them.")
        return chosen

    @property
    def depth(self) -> int:
        return max(self.linears.values(), default=0) + 1

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        """The adapters in the model's order, then the head."""
        slots: list[Slot] = []

        def add(module: str, name: str, kind: Kind, layer: int, shape: tuple[int, ...]) -> None:
            start = slots[-1].span.stop if slots else 0
            gain = RANGE_GAIN * (self.range[1] - self.range[0]) / 2 if self.range and kind == "head" else 1.0
            span = slice(start, start + math.prod(shape))
            slots.append(Slot(f"{module}.{name}", module, kind, layer, shape, span, gain))

        for name, layer in self.adapted.items():
            outputs, inputs = self.features(name)
            add(name, "lora_A.weight", "a", layer, (self.rank, inputs))
            add(name, "lora_B.weight", "b", layer, (outputs, self.rank))
        if self.full:
            pooling = [pooling_layer(self.config)] if self.mean_pooling else []
            apart = tuple(f"{module}." for module in (self.head, *self.fixed_modules, *pooling))
            for name, parameter in self.skeleton.named_parameters():
                if not name.startswith(apart) and self.reads_text(name):
                    module, _, own = name.rpartition(".")
                    add(module, own, "change", 0, tuple(parameter.shape))
        if self.head and self.words:
            add(self.head, WORD_CHANGES, "head", self.depth, (self.labels, self.features(self.head)[1]))
        elif self.head:
            for name, parameter in self.skeleton.get_submodule(self.head).named_parameters():
                add(self.head, name, "head", self.depth, tuple(parameter.shape))
        return tuple(slots)

    @property
    def size(self) -> int:
        return self.slots[-1].span.stop

    def features(self, linear: str) -> tuple[int, int]:
        """A linear layer's outputs and inputs."""
        module = self.skeleton.get_submodule(linear)
        return module.weight.shape[::-1] if isinstance(module, Conv1D) else module.weight.shape

    def scale(self, slot: Slot, scales: Scales) -> float:
        if slot.kind == "head":
            return scales.head
        if slot.kind == "change":
            return 1.0
        return scales.depth[slot.layer * len(scales.depth) // self.depth] * getattr(scales, slot.kind)

    def encoder(self, training: Training) -> Encoder:
        return Encoder(self.tokenizer, self.task, self.longest_row(training), training.keep, self.prompt)

    def longest_row(self, training: Training) -> int:
        return min(training.max_length, self.longest_input)

    @property
    def longest_input(self) -> int:
        return hub.positions(self.skeleton)


@lru_cache(maxsize=4)
def _shared(architecture: Architecture) -> Architecture:
    """Equal architectures share one object, and so the work behind its cached properties."""
    return architecture


def _special_ids(tokenizer: Any) -> set[int]:
    return {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}


def _pools_mean(config: Any, allowed: bool) -> bool:
    return (
        allowed
        and config.model_type in ENCODERS
        and config.num_hidden_layers > 1
        and not config.to_dict().get("is_decoder")
    )


def _ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")
