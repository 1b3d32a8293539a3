"""Saving a model and its tokenizer so that other programs read them as they were trained.

transformers 5 writes some settings under new names. transformers 4 and the converters to GGUF read only the old ones,
and silently take a default where one is missing, so both are written.
"""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

from silotune.data.chat_template import as_trained
from silotune.schema.settings import Training
from silotune.training import hub
from silotune.training.architecture import Architecture

# Converters read SentencePiece's own file, and servers do not load a model that takes images without its processor.
_COMPANIONS = ("tokenizer.model", "preprocessor_config.json", "processor_config.json")
_ROTARY_NAMES = {"gpt_neox": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}}
_LAYERED_NAMES = {
    "modernbert": ("global_rope_theta", "local_rope_theta", "global_attn_every_n_layers"),
    "gemma3_text": ("rope_theta", "rope_local_base_freq", "sliding_window_pattern"),
}
"""Where kinds of layers differ: the bases of global and of local layers, and how often a global one comes."""


def save_model(folder: Path, model: Any, source: str) -> None:
    """`source` is the base model."""
    with hub.quiet():
        model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_bytes())
    # A pipeline takes its settings for decoding from here first.
    config.pop("task_specific_params", None)
    for part in (config, config.get("text_config") or {}):
        part |= _older_rotary_settings(part)
        if part.get("attn_logit_softcapping"):
            # transformers 4 would choose a kernel that leaves the cap out, and reads the choice only under this name.
            config["_attn_implementation"] = "eager"
    _write(folder / "config.json", config | {"torch_dtype": config["dtype"]})
    with hub.loading(source, "the files"):
        companions = [hub.model_file(source, name) for name in _COMPANIONS]
    for file in filter(None, companions):
        shutil.copyfile(file, folder / file.name)


def save_tokenizer(folder: Path, architecture: Architecture, training: Training) -> None:
    """Set so that a plain call cuts, pads and prompts as training did."""
    tokenizer = copy.deepcopy(architecture.tokenizer)
    settings: dict[str, Any] = {"padding_side": "left", "model_input_names": tokenizer.model_input_names}
    if architecture.head:
        side = "left" if training.keep == "end" else "right"
        length = architecture.encoder(training).max_length
        settings |= {"padding_side": "right", "model_max_length": length, "truncation_side": side}
        if not hub.is_masked(architecture.config):
            tokenizer.pad_token_id = architecture.config.pad_token_id
    elif tokenizer.chat_template:
        tokenizer.chat_template = as_trained(tokenizer)
        # Ollama's converter does not read chat_template.jinja.
        settings["chat_template"] = tokenizer.get_chat_template()
    if tokenizer.is_fast:
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
        # Every release knows this class, and it takes tokenizer.json as it is.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    tokenizer.save_pretrained(folder)
    saved = json.loads((folder / "tokenizer_config.json").read_bytes())
    if isinstance(saved.get("extra_special_tokens"), list):
        saved["additional_special_tokens"] = saved.pop("extra_special_tokens")
    if named := saved.pop("model_specific_special_tokens", None):
        saved["extra_special_tokens"] = named
    for key in ("is_local", "local_files_only", "auto_map"):
        saved.pop(key, None)
    _write(folder / "tokenizer_config.json", saved | settings)


def head_arguments(architecture: Architecture) -> str:
    """As code, what PEFT needs to be told to build a base model with this head. The base may have another."""
    config = architecture.config
    padding = f"pad_token_id={config.pad_token_id}"
    if config.get_text_config() is not config:
        padding = f'text_config={{"pad_token_id": {config.pad_token_id}}}'
    labels = f"num_labels={architecture.labels}, problem_type=None"
    return f'{labels}, {padding}, dtype="float32", ignore_mismatched_sizes=True'


def _older_rotary_settings(config: dict[str, Any]) -> dict[str, Any]:
    rotary, family = config.get("rope_parameters") or {}, config.get("model_type", "")
    if family in _LAYERED_NAMES:
        wide, narrow, period = _LAYERED_NAMES[family]
        kinds = config["layer_types"]
        # ModernBERT's groups of layers begin with a global one, and Gemma's end with it.
        step = [*(kinds[1:] if family == "modernbert" else kinds), "full_attention"].index("full_attention") + 1
        scaling = _scaling(rotary["full_attention"], family)
        bases = {wide: rotary["full_attention"]["rope_theta"], narrow: rotary["sliding_attention"]["rope_theta"]}
        return bases | {period: step} | scaling
    names = _ROTARY_NAMES.get(family, {})
    plain = {names.get(key, key): rotary[key] for key in ("rope_theta", "partial_rotary_factor") if key in rotary}
    return plain | _scaling(rotary, family) if plain else {}


def _scaling(rotary: dict[str, Any], family: str) -> dict[str, Any]:
    if rotary.get("rope_type", "default") == "default":
        return {}
    if family == "phi3":
        # It refuses any other key here.
        return {"rope_scaling": {"type": "longrope"} | {key: rotary[key] for key in ("short_factor", "long_factor")}}
    apart = ("rope_theta", "partial_rotary_factor")
    return {"rope_scaling": {key: value for key, value in rotary.items() if key not in apart}}


def _write(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")
