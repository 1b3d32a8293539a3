"""Some of a causal model's layers, frozen. The others' weights are never read into memory."""

import hashlib
import inspect
import json
import threading
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch.func import functional_call
from torch.nn.functional import linear
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING, AttentionInterface, DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.pytorch_utils import Conv1D

from silotune.errors import InputError
from silotune.schema.settings import Compute
from silotune.schema.split import Cut
from silotune.training import hardware, hub

FAMILIES = ("gpt2", "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")

Tensors = Mapping[str, torch.Tensor]
"""Trained tensors under the adapter's names: LoRA's factors, or changes to the weights of those names."""


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *more: Any, **options: Any
) -> Any:
    """On a CPU, attention in bf16 goes backward several times slower than in fp32."""
    dtype = query.dtype if query.is_cuda else torch.float32
    output, _ = sdpa_attention_forward(module, query.to(dtype), key.to(dtype), value.to(dtype), *more, **options)
    return output.to(query.dtype), None


AttentionInterface.register("silotune_split", _attend)


def causal_config(source: str) -> Any:
    config = hub.load_config(source, "classification", 2)
    if config.model_type not in FAMILIES:
        raise InputError(
            f"'{source}' is a {config.model_type} model. Split learning needs one of {', '.join(FAMILIES)}."
        )
    if getattr(config, "activation_function", None) == "gelu_new":
        # The same function, in one kernel.
        config.activation_function = "gelu_pytorch_tanh"
    return config


def trunk_of(source: str, cut: Cut) -> range:
    depth = causal_config(source).num_hidden_layers
    if cut.front + cut.back >= depth:
        raise InputError(
            f"'{source}' has {depth} layers, so {cut.front} in front and {cut.back} at the back leave the server none. "
            "Keep fewer."
        )
    return range(cut.front, depth - cut.back)


def fingerprint(source: str) -> str:
    """Of the checkpoint's files, wherever they lie. They are streamed, never held."""
    with hub.loading(source, "the files"):
        config = hub.stored_config(source)
        settings = {key: value for key, value in config.items() if key not in ("_name_or_path", "transformers_version")}
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
        for path in hub.weight_files(source):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


class Layers:
    """With `ends` it also holds the embeddings and the last norm, and with `vocabulary` the output layer.

    It keeps nothing between calls, so sessions with different adapters share one.
    """

    def __init__(
        self, source: str, held: Collection[int], compute: Compute, *, ends: bool = False, vocabulary: bool = False
    ) -> None:
        self.config = causal_config(source)
        self.device = hardware.choose_device(compute)
        self.dtype = hardware.choose_dtype(compute, self.device)
        self._gpt2 = self.config.model_type == "gpt2"
        self._list = "h" if self._gpt2 else "layers"
        self.model = self._load(source, held, ends, vocabulary).to(self.device)
        self._base = self.model.base_model
        self.width: int = self.config.hidden_size
        self.positions = hub.positions(self.model)
        self._blocks = {index: getattr(self._base, self._list)[index] for index in held}
        arguments = inspect.signature(self._blocks[min(held)].forward).parameters
        self._cache_argument = "cache" if "cache" in arguments else "past_key_values"
        self._lock = threading.Lock()
        self._tensors: Tensors = {}
        self._scaling = 1.0
        for name, module in self._linears(held).items():
            module.register_forward_hook(partial(self._add_lora, name))
        if self.device.type == "cpu":
            hardware.keep_freed_memory()

    def linear_shapes(self, indices: Collection[int]) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each module that could take an adapter."""
        return {
            name: tuple(module.weight.shape[::-1] if isinstance(module, Conv1D) else module.weight.shape)
            for name, module in self._linears(indices).items()
        }

    def weight_shapes(self, indices: Collection[int]) -> dict[str, tuple[int, ...]]:
        return {
            name: tuple(weight.shape)
            for index in indices
            for name, weight in self._blocks[index].named_parameters(self.prefix(index))
        }

    def embed(self, ids: torch.Tensor, offset: int = 0) -> torch.Tensor:
        return self.placed(self.embeddings[ids.to(self.device)], offset)

    @property
    def embeddings(self) -> torch.Tensor:
        return self._base.get_input_embeddings().weight

    def placed(self, vectors: torch.Tensor, offset: int = 0) -> torch.Tensor:
        return vectors + self._base.wpe.weight[offset : offset + vectors.shape[1]] if self._gpt2 else vectors

    def run(
        self,
        indices: range,
        hidden: torch.Tensor,
        tensors: Tensors | None = None,
        scaling: float = 1.0,
        cache: DynamicCache | None = None,
        offset: int = 0,
    ) -> torch.Tensor:
        """[rows, positions, width] through these layers. `cache` holds the `offset` positions before."""
        hidden = hidden.to(self.device, self.dtype)
        places = torch.arange(offset, offset + hidden.shape[1], device=self.device)
        options: dict[str, Any] = {self._cache_argument: cache}
        with self._lock:
            self._tensors, self._scaling = tensors or {}, scaling
            try:
                if not self._gpt2:
                    options["position_embeddings"] = self._base.rotary_emb(hidden, places[None])
                for index in indices:
                    hidden = self._block(index, hidden, attention_mask=self._mask(index, places, offset), **options)
            finally:
                self._tensors = {}
        return hidden

    def finish(self, hidden: torch.Tensor) -> torch.Tensor:
        """From the last layer's output to the input of the head."""
        return (self._base.ln_f if self._gpt2 else self._base.norm)(hidden)

    @property
    def output_weights(self) -> torch.Tensor:
        return self.model.get_output_embeddings().weight

    def _block(self, index: int, hidden: torch.Tensor, **options: Any) -> torch.Tensor:
        block, prefix = self._blocks[index], self.prefix(index)
        changed = {
            name: (weight + change).to(self.dtype)
            for name, weight in block.named_parameters()
            if (change := self._tensors.get(f"{prefix}.{name}")) is not None
        }
        return functional_call(block, changed, (hidden,), options) if changed else block(hidden, **options)

    def _add_lora(self, name: str, _: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        if (a := self._tensors.get(f"{name}.lora_A.weight")) is None:
            return output
        low, b = linear(inputs[0], a.to(self.dtype)), self._tensors[f"{name}.lora_B.weight"].to(self.dtype)
        return torch.addmm(output.flatten(0, -2), low.flatten(0, -2), b.T, alpha=self._scaling).view(output.shape)

    def _mask(self, index: int, places: torch.Tensor, offset: int) -> torch.Tensor | None:
        """None where attention is plainly causal. Padding is on the right, so no mask depends on a row."""
        attention, end = getattr(self._blocks[index], "self_attn", None), offset + len(places)
        mistral = self.config.sliding_window if self.config.model_type in ("mistral", "mixtral") else None
        window = getattr(attention, "sliding_window", mistral) or end
        if end <= window and (offset == 0 or len(places) == 1):
            return None
        behind = places[:, None] - torch.arange(end, device=self.device)
        return ((behind >= 0) & (behind < window))[None, None]

    def prefix(self, index: int) -> str:
        return f"{self.model.base_model_prefix}.{self._list}.{index}"

    def _linears(self, indices: Collection[int]) -> dict[str, Any]:
        return {
            name: module
            for index in indices
            for name, module in self._blocks[index].named_modules(prefix=self.prefix(index))
            if isinstance(module, torch.nn.Linear | Conv1D)
        }

    def _load(self, source: str, held: Collection[int], ends: bool, vocabulary: bool) -> Any:
        stock = (MODEL_FOR_CAUSAL_LM_MAPPING if vocabulary else MODEL_MAPPING)[type(self.config)]

        def build(model: Any, config: Any) -> None:
            # The library builds a model without weights, and then reads only those that it has a place for.
            stock.__init__(model, config)
            blocks = getattr(model.base_model, self._list)
            for index in set(range(len(blocks))).difference(held):
                blocks[index] = torch.nn.Identity()
            for name in () if ends else ("wte", "wpe", "ln_f") if self._gpt2 else ("embed_tokens", "norm"):
                setattr(model.base_model, name, torch.nn.Identity())

        # Under the stock class's name, the library still converts that family's older checkpoints.
        part: Any = type(stock.__name__, (stock,), {"__init__": build, "__module__": stock.__module__})
        with hub.loading(source, "the weights"):
            model, report = hub.read_model(part, source, self.config, self.dtype, attn_implementation="silotune_split")
        if absent := sorted(report["missing_keys"]):
            raise InputError(f"The checkpoint of '{source}' lacks weights such as {absent[0]}. Use a whole one.")
        return model.eval().requires_grad_(False)
