"""Loading from a Hugging Face id or folder: safetensors only, and no remote code."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoTokenizer
from transformers.utils import logging

from silotune.errors import InputError
from silotune.schema.tasks import TaskName, traits_of
from silotune.tasks import task_named

Form = TaskName | Literal["fill-mask"]
"""What a checkpoint is loaded to do, which decides the layers on top of it."""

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
        where = "the folder" if Path(source).is_dir() else "the id or folder name, and the network,"
        raise InputError(
            f"Cannot load {what} of the model '{source}': {first_line(error)}. Check {where} and that the model "
            "has safetensors weights and needs no code of its own."
        ) from None


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:240].rstrip(".")


@lru_cache(maxsize=4)
def load_tokenizer(source: str) -> Any:
    with loading(source, "the tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no vocabulary")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    return tokenizer


def load_config(source: str, task: TaskName, labels: int) -> Any:
    with loading(source, "the configuration"):
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    if config.is_encoder_decoder:
        raise InputError(
            f"'{source}' is an encoder-decoder model ({config.model_type}). Use an encoder or a causal one."
        )
    if traits_of(task).generates and type(config) in MODEL_FOR_MASKED_LM_MAPPING:
        raise InputError(f"'{source}' is an encoder ({config.model_type}), and cannot generate. Use a causal model.")
    if not traits_of(task).generates:
        config.num_labels = labels
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = load_tokenizer(source).pad_token_id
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
        model, report = kind.from_pretrained(
            source if tensors is None else None,
            state_dict=tensors,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    # Evaluation mode turns dropout off. Masks from a shared generator would let one unit shift all the others'.
    model.eval().requires_grad_(False)
    return model, set(report["missing_keys"]) | {entry[0] for entry in report["mismatched_keys"]}


def load_whole(auto_class: Any, source: str, config: Any, optional: str | tuple[()] = ()) -> Any:
    """A model to score with, in fp32. Only weights whose names start with `optional` may be absent."""
    model, report = auto_class.from_pretrained(
        source,
        config=config,
        dtype=torch.float32,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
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
