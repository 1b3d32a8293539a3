"""A model whose lower layers stay in the checkpoint's files, and are in memory one at a time.

A device map with layers on disk does not do this. While it loads, transformers converts every tensor through one
mapping of the file, so in any precision but the checkpoint's the whole model becomes resident.
"""

import re
from collections import defaultdict
from functools import partial
from typing import Any

import torch

from silotune.errors import RefusalError
from silotune.schema.settings import Compute
from silotune.schema.spec import Recipe
from silotune.training import hub
from silotune.training.architecture import Architecture
from silotune.training.stacks import stack_for
from silotune.training.stored import StoredTensors, is_pickled

_LAYER = re.compile(r"(.*?)\.(\d+)\.")


def cannot_stream(cause: str, fix: str) -> RefusalError:
    """The text may leave a site, so it names no folder."""
    return RefusalError("stream", f"`compute.stream` is set, but {cause}. {fix}, or unset `compute.stream`.")


def streamed_layers(architecture: Architecture, compute: Compute) -> int:
    """How many layers, from the input, are read from disk. Refuses a model of which none can be."""
    if not compute.stream:
        return 0
    top_only = "Set `lora.layers` to 1 or 2" + (', or `training.mode` to "head"' if architecture.head else "")
    if architecture.full:
        raise cannot_stream("full fine-tuning leaves no layer frozen", 'Use mode = "lora" with `lora.layers`')
    if compute.quantize != "none":
        raise cannot_stream("streamed layers cannot be quantised", "Remove `compute.quantize`")
    if stack_for(architecture.skeleton, architecture.mean_pooling, architecture.form == "fill-mask") is None:
        raise off_the_fast_path(architecture)
    if count := min(architecture.adapted.values(), default=architecture.depth):
        return count
    raise cannot_stream("the job has adapters on every layer, and only the layers below them are streamed", top_only)


def check_streaming(recipe: Recipe, architecture: Architecture, compute: Compute) -> None:
    """That this machine can train the job."""
    if streamed_layers(architecture, compute) and recipe.defences.neftune:
        raise cannot_stream("NEFTune changes the frozen layers' input at every step", "Remove `defences.neftune`")


def off_the_fast_path(architecture: Architecture) -> RefusalError:
    cause = f"this {architecture.config.model_type} model is not on the fast path, and cannot run a layer at a time"
    return cannot_stream(cause, "Use a model that is, such as BERT or Llama")


class StreamedModel:
    """transformers is given a stand-in for every matrix, so it matches the checkpoint's names and reads nothing.

    A matrix that is not in memory is NaN, so that no use of one can pass unnoticed.
    """

    def __init__(self, architecture: Architecture, dtype: torch.dtype, device: torch.device) -> None:
        source, self._device = architecture.source, device
        with hub.loading(source, "the weights"):
            pickled = any(map(is_pickled, hub.weight_files(source)))
        if pickled:
            cause = "the model has only pytorch_model.bin, which cannot be read a layer at a time"
            raise cannot_stream(cause, "Use a copy in safetensors")
        self._stored = stored = StoredTensors(source)
        with hub.loading(source, "the weights"):
            given = {
                name: _stand_in(shape, dtype, "cpu") if len(shape) > 1 else stored.read(name).clone()
                for name, shape in stored.shapes.items()
            }
        names = {value.data_ptr(): name for name, value in given.items()}
        self.model, self.absent = hub.load_model(source, architecture.config, architecture.form, dtype, dict(given))
        self._matrices: dict[str, tuple[torch.Tensor, str]] = {}
        for name, parameter in self.model.named_parameters():
            if parameter.ndim > 1 and name not in self.absent:
                stored_as = names.get(parameter.data_ptr())
                if stored_as is None or stored.shapes[stored_as] != parameter.shape:
                    raise cannot_stream(f"the checkpoint's {name} must be converted on loading", "Use another model")
                self._matrices[name] = parameter, stored_as
        self._layers: dict[int, list[tuple[torch.Tensor, str]]] = defaultdict(list)
        self._held: int | None = None

    def read_all_but(self, layers: int) -> None:
        """Read what stays in memory. The first `layers` layers then read themselves whenever they are called."""
        for name, (parameter, stored_as) in self._matrices.items():
            layer = _LAYER.match(name)
            if layer is None or (index := int(layer[2])) >= layers:
                self._read(parameter, stored_as)
                continue
            if index not in self._layers:
                self.model.get_submodule(layer[0][:-1]).register_forward_pre_hook(partial(self._before, index))
            self._layers[index].append((parameter, stored_as))
        for index in self._layers:
            self._drop(index)

    def hold(self, index: int) -> None:
        """Have this layer in memory, in place of the one that was."""
        if index == self._held:
            return
        if self._held is not None:
            self._drop(self._held)
        self._held = None
        try:
            for parameter, stored_as in self._layers[index]:
                self._read(parameter, stored_as)
        except BaseException:
            self._drop(index)
            raise
        self._held = index

    def _before(self, index: int, *_: Any) -> None:
        self.hold(index)

    def _read(self, parameter: torch.Tensor, stored_as: str) -> None:
        # A kernel may round by the alignment of its operands, which only PyTorch's own memory always has.
        parameter.data = self._stored.read(stored_as).to(self._device, parameter.dtype, copy=True)

    def _drop(self, index: int) -> None:
        for parameter, _ in self._layers[index]:
            parameter.data = _stand_in(tuple(parameter.shape), parameter.dtype, self._device)


def _stand_in(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)
