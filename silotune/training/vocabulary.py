"""A tokenizer that gives only tokens for which its model has embeddings."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from silotune.errors import InputError

_NEEDED = ("bos_token", "eos_token", "unk_token", "cls_token", "sep_token")


def fitted(tokenizer: Any, size: int, source: str) -> Any:
    """Without the added tokens from the id `size` on, whose spellings then count as ordinary text.

    People often add a padding token and do not resize the model, and Gemma 3's text models keep the token for images.
    """
    vocabulary = tokenizer.get_vocab()
    beyond = {token for token, number in vocabulary.items() if number >= size}
    if not beyond:
        return tokenizer
    needed = {getattr(tokenizer, name) for name in _NEEDED}
    needed |= set(tokenizer.convert_ids_to_tokens(tokenizer("a", "a")["input_ids"]))
    if tokenizer.is_fast and beyond.isdisjoint(needed):
        tokenizer = _without(tokenizer, beyond)
        beyond = {token for token, number in tokenizer.get_vocab().items() if number >= size}
    if beyond:
        raise InputError(
            f"The tokenizer of '{source}' has {len(vocabulary):,} tokens and the model has embeddings for {size:,}, so "
            f"it cannot read {min(beyond & needed or beyond)!r}. Use the tokenizer that the model was trained with."
        )
    return tokenizer


def _without(tokenizer: Any, tokens: set[str]) -> Any:
    """The library has no call that removes a token, so this edits a copy of its files."""
    with TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        backend, settings = Path(folder, "tokenizer.json"), Path(folder, "tokenizer_config.json")
        content = json.loads(backend.read_bytes())
        content["added_tokens"] = [token for token in content["added_tokens"] if token["content"] not in tokens]
        content["padding"] = None
        backend.write_text(json.dumps(content))
        kept = _pruned(json.loads(settings.read_bytes()), tokens)
        # A class would fill in its own default for a padding token that is not mentioned.
        settings.write_text(json.dumps({"pad_token": None} | kept))
        return type(tokenizer).from_pretrained(folder)


def _pruned(value: Any, tokens: set[str]) -> Any:
    if isinstance(value, dict):
        return {key: _pruned(each, tokens) for key, each in value.items() if not _is_one_of(each, tokens)}
    return [each for each in value if not _is_one_of(each, tokens)] if isinstance(value, list) else value


def _is_one_of(value: Any, tokens: set[str]) -> bool:
    spelling = value.get("content") if isinstance(value, dict) else value
    return isinstance(spelling, str) and spelling in tokens
