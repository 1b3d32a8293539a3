"""A whole model with the adapter folded in, which transformers loads without PEFT."""

from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D

from silotune.schema.spec import Recipe
from silotune.tasks import head_task
from silotune.training.architecture import Architecture, Weights
from silotune.training.assembly import load_frozen
from silotune.training.portable import save_model, save_tokenizer


def save_merged(folder: Path, recipe: Recipe, weights: Weights) -> None:
    """In fp32: rounding the sum to bf16 would lose much of a small update."""
    architecture = Architecture.of(recipe)
    model = load_frozen(architecture, torch.float32)
    if getattr(model, "is_quantized", False):
        model = model.dequantize(dtype=torch.float32).requires_grad_(False)
    for name in architecture.adapted:
        module = model.get_submodule(name)
        change = torch.from_numpy(weights[f"{name}.lora_B.weight"] @ weights[f"{name}.lora_A.weight"])
        module.weight.add_(change.T if isinstance(module, Conv1D) else change, alpha=architecture.scaling)
    for slot in architecture.slots:
        if slot.kind == "head" and architecture.prompt:
            _untie(model)
            model.get_submodule(slot.module).weight[architecture.prompt.words] += torch.from_numpy(weights[slot.name])
        elif slot.kind == "head":
            model.get_parameter(slot.name).copy_(torch.from_numpy(weights[slot.name]))
        elif slot.kind == "change":
            model.get_parameter(slot.name).add_(torch.from_numpy(weights[slot.name]))
    if recipe.outputs and not recipe.label_words:
        model.config.id2label = dict(enumerate(recipe.outputs))
        model.config.label2id = {label: index for index, label in enumerate(recipe.outputs)}
        model.config.problem_type = head_task(recipe).problem_type
    if recipe.traits.generates:
        stops, pad = list(architecture.encoder(recipe.training).stop_ids), architecture.tokenizer.pad_token_id
        model.generation_config = GenerationConfig(do_sample=False, eos_token_id=stops, pad_token_id=pad)
    save_model(folder, model, architecture.source)
    save_tokenizer(folder, architecture, recipe.training)


def _untie(model: Any) -> None:
    """Or a change to the output layer would change the embeddings too. The one switch also unties the biases."""
    own = dict(model.named_parameters())
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if name not in own:
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, torch.nn.Parameter(parameter.clone(), requires_grad=False))
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
