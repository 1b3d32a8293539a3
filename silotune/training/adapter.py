"""Adapter folders, in the format that stock PEFT reads.

Under label words the head is saved as one more LoRA layer, on the output layer. Its A is the trained change, with a row
for each label, and its B is fixed: it adds each row to that label's word.
"""

import json
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from silotune.errors import InputError
from silotune.io.files import load_json, save_json
from silotune.schema.calibration import Calibration
from silotune.schema.run import AdapterInfo
from silotune.tasks import task_named
from silotune.training.architecture import WORD_CHANGES, Architecture, Weights
from silotune.training.portable import save_tokenizer
from silotune.training.weights import mismatch, shapes_of

TENSORS, INFO, CALIBRATION = "adapter_model.safetensors", "silotune.json", "calibration.json"
CHANGES = "weight_changes.safetensors"
"""In place of `TENSORS` after full fine-tuning, which PEFT cannot hold."""
_PREFIX = "base_model.model."


def save_adapter(
    folder: Path, info: AdapterInfo, weights: Weights, source: str | None = None, calibration: Calibration | None = None
) -> None:
    """`source` is the base model's folder, where the recipe's name does not lead to it."""
    architecture = Architecture.of(info.recipe, source)
    tensors = {_saved_as(name): torch.from_numpy(np.ascontiguousarray(value)) for name, value in weights.items()}
    tensors |= _untrained(architecture)
    file = folder / (CHANGES if architecture.full else TENSORS)
    save_file({_PREFIX + name: value for name, value in tensors.items()}, file, {"format": "pt"})
    if not architecture.full:
        _peft_config(architecture).save_pretrained(str(folder))
    save_tokenizer(folder, architecture, info.recipe.training)
    save_json(folder / INFO, info)
    if calibration:
        save_json(folder / CALIBRATION, calibration)


def find_adapter(path: Path) -> Path:
    """The adapter folder, given itself or its run folder."""
    for folder in (path, path / "adapter"):
        if (folder / TENSORS).is_file() or (folder / CHANGES).is_file():
            return folder
    if (path / "run.json").is_file():
        raise InputError(f"The run in {path} has no adapter yet. Finish it with --resume.")
    raise InputError(f"{path} is neither a run folder nor an adapter folder: it has no {TENSORS}. Check the path.")


def load_info(folder: Path) -> AdapterInfo:
    if not (folder / INFO).is_file():
        raise InputError(f"{folder} has no {INFO}, which names its task and labels. Copy the whole adapter folder.")
    return load_json(folder / INFO, AdapterInfo)


def load_calibration(folder: Path) -> Calibration | None:
    if not (folder / CALIBRATION).exists():
        return None
    calibration = load_json(folder / CALIBRATION, Calibration)
    if reason := calibration.misfit(load_info(folder).recipe.labels):
        raise InputError(f"{folder / CALIBRATION} does not fit: {reason}. Copy the whole adapter folder.")
    return calibration


def load_weights(folder: Path, architecture: Architecture, *, headless: bool = False) -> Weights:
    """The trainable tensors. Any key that is missing, extra or misshapen is an error.

    With `headless`, the adapter may also be one that has only LoRA's own tensors, which are all that is returned.
    """
    file, other = (folder / name for name in ((CHANGES, TENSORS) if architecture.full else (TENSORS, CHANGES)))
    if other.exists():
        raise InputError(f"{folder} holds {other.name}, which is for another `training.mode`. Use the run's own files.")
    try:
        stored = {name.removeprefix(_PREFIX): value.float() for name, value in load_file(file).items()}
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read {file}: {error}. Copy the adapter again.") from None
    # Earlier releases also adapted the vision tower of a model that has one, which changes no answer.
    stored = {name: value for name, value in stored.items() if architecture.reads_text(name)}
    untrained = _untrained(architecture)
    trained = {_saved_as(name): name for name in shapes_of(architecture)}
    shapes = {_saved_as(name): shape for name, shape in shapes_of(architecture).items()}
    shapes |= {name: tuple(value.shape) for name, value in untrained.items()}
    if headless and not (architecture.full or architecture.words) and all(".lora_" in name for name in stored):
        untrained, shapes = {}, {name: shape for name, shape in shapes.items() if ".lora_" in name}
    fault = mismatch({name: value.numpy() for name, value in stored.items()}, shapes)
    changed = (name for name, value in untrained.items() if not torch.equal(stored[name], value))
    if not fault and (name := next(changed, None)):
        fault = f"the tensor {name} was trained, and Silotune keeps it fixed"
    if fault:
        raise InputError(
            f"The adapter in {folder} does not fit: {fault}. "
            "The model, task, labels, pooling and [lora] settings must be those that it was trained with."
        )
    return {trained[name]: value.numpy() for name, value in stored.items() if name not in untrained}


def check_peft_config(folder: Path, architecture: Architecture) -> None:
    """That PEFT would apply these tensors just as Silotune does."""
    if architecture.full:
        return
    file = folder / "adapter_config.json"
    try:
        stored = dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        raise InputError(f"{folder} has no readable {file.name}. Copy the whole adapter folder.") from None
    ours = json.loads(json.dumps(_peft_config(architecture).to_dict(), default=sorted))
    for key in ours.keys() - {"base_model_name_or_path", "peft_version", "auto_mapping"}:
        given, wanted = stored.get(key) or None, ours[key] or None
        if key == "target_modules" and isinstance(given, list):
            given, wanted = (_selected(architecture, targets) for targets in (given, ours[key]))
        if given != wanted and (key in stored or key in ("r", "lora_alpha", "target_modules")):
            raise InputError(f"`{key}` in {file} is not what the job trained with. Ask for the run's own adapter.")


def _selected(architecture: Architecture, targets: list[object]) -> list[str]:
    """The modules on a text's way that PEFT adapts for these `target_modules`."""
    endings = tuple(f".{target}" for target in targets)
    names = (name for name, _ in architecture.skeleton.named_modules())
    return [name for name in names if f".{name}".endswith(endings) and architecture.reads_text(name)]


def _saved_as(name: str) -> str:
    module, _, own = name.rpartition(".")
    return f"{module}.lora_A.weight" if own == WORD_CHANGES else name


def _untrained(architecture: Architecture) -> dict[str, torch.Tensor]:
    tensors = architecture.fixed_weights()
    if architecture.head and architecture.prompt:
        places = torch.zeros(architecture.features(architecture.head)[0], architecture.labels)
        places[architecture.prompt.words, range(architecture.labels)] = 1.0
        tensors[f"{architecture.head}.lora_B.weight"] = places
    elif architecture.head_only:
        # PEFT wants at least one LoRA layer, so a head comes with one that does nothing.
        name = next(iter(architecture.linears))
        outputs, inputs = architecture.features(name)
        tensors[f"{name}.lora_A.weight"] = torch.zeros(architecture.rank, inputs)
        tensors[f"{name}.lora_B.weight"] = torch.zeros(outputs, architecture.rank)
    return tensors


def _peft_config(architecture: Architecture) -> LoraConfig:
    model = architecture.skeleton
    output = [architecture.head] if architecture.head and architecture.words else []
    targets = [*architecture.adapted, *output] or [next(iter(architecture.linears))]
    conv = isinstance(model.get_submodule(targets[0]), Conv1D)
    # Servers such as vLLM expect bare endings, so use those where they select the same layers.
    endings = {name.split(".")[-1] for name in targets}
    if [name for name, _ in model.named_modules() if name.split(".")[-1] in endings] == targets:
        targets = sorted(endings)
    inside = f"{model.base_model_prefix}."
    saved = [*architecture.fixed_modules, architecture.head] if architecture.head and not output else []
    layers = architecture.config.num_hidden_layers - 1 if architecture.appends_pooling else 0
    return LoraConfig(
        base_model_name_or_path=architecture.source,
        task_type=None if architecture.form == "fill-mask" else task_named(architecture.form).peft_type,
        inference_mode=True,
        r=architecture.rank,
        lora_alpha=architecture.scaling * architecture.rank,
        target_modules=targets,
        rank_pattern=dict.fromkeys(output, architecture.labels),
        alpha_pattern=dict.fromkeys(output, architecture.labels),
        fan_in_fan_out=conv,
        modules_to_save=sorted({name if name.startswith(inside) else name.split(".")[0] for name in saved}) or None,
        layer_replication=[(0, layers), (layers - 1, layers)] if layers else None,
    )
