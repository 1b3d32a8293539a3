"""Turning a checkpoint into the model that is trained: quantised if asked, with fixed weights and LoRA layers."""

from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import BitsAndBytesConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from silotune.errors import InputError
from silotune.io.extras import require_extra
from silotune.schema.settings import Compute
from silotune.training import hub
from silotune.training.architecture import Architecture
from silotune.training.lora import AdapterContext, LoraLinear
from silotune.training.pooling import pooling_layer
from silotune.training.streaming import StreamedModel
from silotune.training.word_rows import WordRows


def load_frozen(architecture: Architecture, dtype: torch.dtype, **options: Any) -> Any:
    """A plain transformers model with the fixed weights in place."""
    model, absent = hub.load_model(architecture.source, architecture.config, architecture.form, dtype, **options)
    _fix(model, _fixed_weights(architecture, model, absent))
    return model


def load_streamed(architecture: Architecture, dtype: torch.dtype, device: torch.device, layers: int) -> StreamedModel:
    """The same, with the first `layers` layers left on disk."""
    streamed = StreamedModel(architecture, dtype, device)
    fixed = _fixed_weights(architecture, streamed.model, streamed.absent)
    with hub.loading(architecture.source, "the weights"):
        streamed.read_all_but(layers)
    _fix(streamed.model, fixed)
    return streamed


def check_checkpoint(architecture: Architecture, compute: Compute) -> None:
    """That it has every weight. They are loaded in the checkpoint's own type, so that none needs converting."""
    dtype = architecture.config.dtype or torch.float32
    if compute.stream:
        streamed = StreamedModel(architecture, dtype, torch.device("cpu"))
        _fixed_weights(architecture, streamed.model, streamed.absent)
    else:
        load_frozen(architecture, dtype)


def _fixed_weights(architecture: Architecture, model: Any, absent: set[str]) -> dict[str, torch.Tensor]:
    """Those that are set by rule. Any other that is absent must be a trained one."""
    if architecture.words and any(not name.startswith(f"{model.base_model_prefix}.") for name in absent):
        raise InputError(
            f"The checkpoint of '{architecture.source}' has no language-model head, so it has no scores for label "
            "words. Use a checkpoint that was saved as a masked or causal language model, or remove [label_words]."
        )
    fixed = architecture.fixed_weights()
    if architecture.appends_pooling:
        # The added layer's other weights have no effect.
        added = (name for name in absent if name.startswith(f"{pooling_layer(architecture.config)}."))
        fixed = {name: torch.zeros(()) for name in added} | fixed
    if random := sorted(absent - fixed.keys() - {slot.name for slot in architecture.slots}):
        raise InputError(
            f"The checkpoint of '{architecture.source}' lacks {len(random)} weights, such as {random[0]}, which would "
            f"stay random. Use a checkpoint of a whole model that suits {architecture.task}."
        )
    return fixed


def _fix(model: Any, fixed: dict[str, torch.Tensor]) -> None:
    for name, value in fixed.items():
        model.get_parameter(name).copy_(value)


def assemble(
    architecture: Architecture,
    compute: Compute,
    device: torch.device,
    dtype: torch.dtype,
    context: AdapterContext,
    streamed: StreamedModel | None,
) -> Any:
    if architecture.full and compute.quantize != "none":
        raise InputError('Quantised weights cannot be trained. Remove `compute.quantize`, or use mode = "lora".')
    options = _four_bit(architecture, device, dtype) if compute.quantize == "4bit" else {}
    model = streamed.model if streamed else load_frozen(architecture, dtype, **options)
    if architecture.head and architecture.prompt:
        cap = getattr(architecture.config.get_text_config(), "final_logit_softcapping", None)
        model.set_submodule(architecture.head, WordRows(model.get_output_embeddings(), architecture.prompt.words, cap))
    elif architecture.head:
        # The head is applied outside the model, so the model's "logits" become the head's input.
        model.set_submodule(architecture.head, torch.nn.Identity())
    adapters = [slot for slot in architecture.slots if slot.kind in ("a", "b")]
    for a, b in zip(adapters[::2], adapters[1::2], strict=True):
        model.set_submodule(a.module, LoraLinear(model.get_submodule(a.module), a, b, architecture.scaling, context))
    return model if options else model.to(device)


def checkpoint_layers(model: Any) -> None:
    """transformers' own switch works only in training mode, which would turn dropout on."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise InputError(f"The {model.config.model_type} model has no checkpointing. Unset `compute.checkpointing`.")
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def _four_bit(architecture: Architecture, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    require_extra("bitsandbytes", "qlora", '`compute.quantize = "4bit"`')
    linear = (name for name, module in architecture.skeleton.named_modules() if isinstance(module, torch.nn.Linear))
    quantization = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[
            name for name in linear if name not in architecture.linears and architecture.reads_text(name)
        ],
    )
    return {"quantization_config": quantization, "device_map": {"": device}}
