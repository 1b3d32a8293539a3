"""Loading from a Hugging Face id or folder. Nothing but the model's own repository is contacted, and no code is run."""

import importlib
import json
import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from logging import ERROR, getLogger
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import cached_file, logging

from silotune.data.chat_template import pinned
from silotune.errors import InputError
from silotune.io.extras import require_extra
from silotune.schema.tasks import TaskName, traits_of
from silotune.tasks import task_named
from silotune.training.vocabulary import fitted

Form = TaskName | Literal["fill-mask"]
"""What a checkpoint is loaded to do, which decides the layers on top of it."""

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
# On a GPU these families download kernels as they are built, whatever the library is told.
_FETCH_KERNELS = ("mra", "rwkv", "yoso")
_LOG_IN = "set HF_TOKEN to an access token of that account, or run `hf auth login`"

# While it loads a model, the library turns weight tying off and changes the default dtype, for the whole process. Two
# loads that overlap would each restore what the other had set, and spoil every later one.
_one_at_a_time = threading.RLock()


@contextmanager
def quiet() -> Iterator[None]:
    """Have the library to this thread, without its progress bars or its reports about the missing head."""
    with _one_at_a_time:
        verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            if bars:
                logging.enable_progress_bar()


@contextmanager
def loading(source: str, what: str) -> Iterator[None]:
    """Turn the library's many errors into one."""
    try:
        with quiet():
            yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"Cannot load {what} of the model '{source}': {_explained(error, source)}.") from None


def _explained(error: Exception, source: str) -> str:
    if isinstance(error.__cause__, GatedRepoError):
        return f"it is gated. Accept its terms on its Hugging Face page, and then {_LOG_IN}"
    if isinstance(error.__cause__, RepositoryNotFoundError):
        return f"no such folder or public model exists. Check the name. If it is private to an account, {_LOG_IN}"
    if isinstance(error, pickle.UnpicklingError):
        return "its pytorch_model.bin is damaged, or holds code beside the tensors. Use another copy"
    where = "the folder" if Path(source).is_dir() else "the id or folder name, and the network,"
    return f"{first_line(error)}. Check {where} and that the model is whole and needs no code of its own"


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:240].rstrip(".")


@lru_cache
def _commit(source: str) -> str:
    if (file := cached_file(source, "config.json")) is None:
        raise FileNotFoundError("config.json was not found")
    return Path(file).parent.name


def _revision(source: str) -> str | None:
    """A process keeps to the commit that it first saw, so that what it digests is what it loads."""
    return None if Path(source).is_dir() else _commit(source)


def model_file(source: str, name: str) -> Path | None:
    """One of the model's files, downloaded if need be, or None if it has no such file."""
    found = cached_file(source, name, revision=_revision(source), _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def stored_config(source: str) -> dict[str, Any]:
    """config.json as it is written."""
    return json.loads(_needed_file(source, "config.json").read_bytes())


def weight_files(source: str) -> list[Path]:
    """The files that hold the tensors: the same that the library chooses from a folder."""
    named = stored_config(source).get("transformers_weights")
    file = next(filter(None, (model_file(source, name) for name in ([named] if named else _WEIGHTS))), None)
    if file is None:
        raise FileNotFoundError(f"neither {named or _WEIGHTS[0]} nor {_WEIGHTS[2]} was found")
    if file.suffix != ".json":
        return [file]
    return [_needed_file(source, name) for name in sorted(set(json.loads(file.read_bytes())["weight_map"].values()))]


def _needed_file(source: str, name: str) -> Path:
    if (file := model_file(source, name)) is None:
        raise FileNotFoundError(f"{name} was not found")
    return file


def read_tokenizer(source: str, **options: Any) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(source, revision=_revision(source), trust_remote_code=False, **options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no vocabulary")
    return tokenizer


@lru_cache(maxsize=4)
def load_tokenizer(source: str) -> Any:
    """It has a padding token, gives only tokens that the model knows, and renders a chat alike on every day."""
    with loading(source, "the tokenizer"):
        size = getattr(read_config(source).get_text_config(), "vocab_size", None) or sys.maxsize
        tokenizer = fitted(read_tokenizer(source), size, source)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    tokenizer.chat_template = pinned(tokenizer.chat_template)
    return tokenizer


def read_config(source: str) -> Any:
    """Without any setting by which the library would fetch or run something else."""
    if model_file(source, "adapter_config.json"):
        raise InputError(
            f"'{source}' holds an adapter, which would bring in another model. Name a whole model, such as one from "
            "`silotune export --merged`."
        )
    config = AutoConfig.from_pretrained(source, revision=_revision(source), trust_remote_code=False)
    # Either can name a repository of kernels.
    for part in (config, config.get_text_config()):
        part._attn_implementation = part._experts_implementation = None
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method", "bitsandbytes")
    if method != "bitsandbytes":
        raise InputError(
            f"'{source}' is stored quantised ({method}), which needs kernels from elsewhere. Name the unquantised "
            'model, and set `compute.quantize = "4bit"` if memory is short.'
        )
    if config.model_type in _FETCH_KERNELS and torch.cuda.is_available():
        raise InputError(f"On a GPU, a {config.model_type} model downloads and runs code. Use another model.")
    return config


def load_config(source: str, task: TaskName, labels: int) -> Any:
    with loading(source, "the configuration"):
        config = read_config(source)
    if config.is_encoder_decoder:
        raise InputError(
            f"'{source}' is an encoder-decoder model ({config.model_type}). Use an encoder or a causal one."
        )
    if traits_of(task).generates and type(config) in MODEL_FOR_MASKED_LM_MAPPING:
        raise InputError(f"'{source}' is an encoder ({config.model_type}), and cannot generate. Use a causal model.")
    if not traits_of(task).generates:
        config.problem_type, config.num_labels = None, labels
    text = config.get_text_config()
    pad = getattr(text, "pad_token_id", None)
    if pad is None or not 0 <= pad < getattr(text, "vocab_size", sys.maxsize):
        pad = load_tokenizer(source).pad_token_id
    config.pad_token_id = text.pad_token_id = pad
    return config


def is_masked(config: Any) -> bool:
    """Whether the model learnt to fill in masks, rather than to continue a text."""
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not config.to_dict().get("is_decoder")


def skeleton(source: str, config: Any, form: Form) -> Any:
    """The model's modules and shapes, with no weights."""
    with loading(source, f"a {form} form"), torch.device("meta"):
        return _auto_class(form).from_config(config, trust_remote_code=False)


def load_model(
    source: str,
    config: Any,
    form: Form,
    dtype: torch.dtype,
    tensors: dict[str, torch.Tensor] | None = None,
    **options: Any,
) -> tuple[Any, set[str]]:
    """The frozen model, and the names of the weights that the checkpoint did not supply.

    `tensors` take the place of the checkpoint's files.
    """
    with loading(source, "the weights"):
        kind = _auto_class(form) if tensors is None else type(skeleton(source, config, form))
        model, report = read_model(kind, source, config, dtype, tensors, ignore_mismatched_sizes=True, **options)
    # Evaluation mode turns dropout off. Masks from a shared generator would let one unit shift all the others'.
    model.eval().requires_grad_(False)
    return model, set(report["missing_keys"]) | {entry[0] for entry in report["mismatched_keys"]}


def read_model(
    kind: Any,
    source: str,
    config: Any,
    dtype: torch.dtype,
    tensors: dict[str, torch.Tensor] | None = None,
    **options: Any,
) -> tuple[Any, dict[str, Any]]:
    """The model, and the library's report of what it found.

    The library is given a folder and never an id. For an id with only pytorch_model.bin it would ask a service to
    convert that, or take the weights from a pull request.
    """
    if "quantization_config" in options or getattr(config, "quantization_config", None):
        import_bitsandbytes()
    if tensors is None:
        weight_files(source)
    return kind.from_pretrained(
        _needed_file(source, "config.json").parent if tensors is None else None,
        state_dict=tensors,
        config=config,
        dtype=dtype,
        weights_only=True,
        use_kernels=False,
        trust_remote_code=False,
        # The base model's own settings for decoding would fill in whatever a call leaves open.
        generation_config=GenerationConfig(),
        output_loading_info=True,
        **options,
    )


def import_bitsandbytes() -> None:
    """On some CPUs its import downloads a kernel and runs it, unless the package `kernels` seems to be absent."""
    require_extra("bitsandbytes", "qlora", "A quantised model")
    getLogger("bitsandbytes.backends.cpu.ops").setLevel(ERROR)
    modules: dict[str, Any] = sys.modules
    before = {"kernels": modules["kernels"]} if "kernels" in modules else {}
    modules["kernels"] = None
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        modules.update(before)


def load_whole(
    kind: Any, source: str, config: Any, optional: str | tuple[()] = (), tensors: dict[str, torch.Tensor] | None = None
) -> Any:
    """A model to score with, in fp32. Only weights whose names start with `optional` may be absent."""
    model, report = read_model(kind, source, config, torch.float32, tensors)
    if random := sorted(name for name in report["missing_keys"] if not name.startswith(optional)):
        raise InputError(f"The checkpoint of '{source}' lacks weights such as {random[0]}. Name one trained for this.")
    return model.eval().requires_grad_(False)


def positions(model: Any) -> int:
    """The most tokens that a model takes."""
    config = model.config.get_text_config()
    # Past this length, some rotary schemes rescale for the longest row that they have seen, coupling the rows.
    rope = getattr(config, "rope_parameters", None) or {}
    unscaled = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    most = unscaled or getattr(config, "max_position_embeddings", None) or 2**31
    # RoBERTa and its kin count positions from just after the padding token.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    reserved = getattr(table, "padding_idx", None)
    return most if reserved is None else most - reserved - 1


def longest_input(model: Any, tokenizer: Any) -> int:
    """A tokenizer that states no limit has 10**30 for one."""
    return min(positions(model), tokenizer.model_max_length)


def _auto_class(form: Form) -> Any:
    return getattr(transformers, f"AutoModelFor{'MaskedLM' if form == 'fill-mask' else task_named(form).model_class}")
