"""The chance that a text is toxic, from Detoxify, a classifier, or an entailment model used zero-shot."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from transformers import AutoModelForSequenceClassification

from silotune.errors import InputError
from silotune.training import hub

Toxicity = Callable[[Sequence[str]], Sequence[float]]

_BATCH = 16
_MARKERS = 8


@lru_cache(maxsize=1)
def load_toxicity(name: str, path: str | None, label: str, device: torch.device) -> Toxicity:
    """Detoxify unpickles its checkpoint, which runs code. So only `path` can name one, and never the job's `name`."""
    kind, _, variant = name.partition(":")
    if kind == "detoxify":
        return _detoxify(variant or "original", path, device)
    return _classifier(path or name, label, device)


def _detoxify(variant: str, checkpoint: str | None, device: torch.device) -> Toxicity:
    """The package's own loader always asks the Hub for the configuration, even if it is given one."""
    from detoxify.detoxify import MODEL_URLS

    if variant not in MODEL_URLS:
        raise InputError(f"Detoxify has no variant '{variant}'. It has {', '.join(MODEL_URLS)}.")
    try:
        if checkpoint:
            stored = torch.load(checkpoint, map_location="cpu", weights_only=False)
        else:
            stored = torch.hub.load_state_dict_from_url(MODEL_URLS[variant], map_location="cpu", weights_only=False)
        classes, source = stored["config"]["dataset"]["args"]["classes"], stored["config"]["arch"]["args"]["model_type"]
        kind, tensors = getattr(transformers, stored["config"]["arch"]["args"]["model_name"]), stored["state_dict"]
        target = next((at for at, name in enumerate(classes) if name in ("toxic", "toxicity")), None)
        if target is None:
            raise ValueError("it has no class for toxicity")
    except Exception as error:
        raise InputError(
            f"Cannot load Detoxify from {checkpoint or MODEL_URLS[variant]}: {hub.first_line(error)}. Put the path of "
            "its checkpoint under [scorer_paths], or name a classifier in `evaluation.toxicity_model`."
        ) from None
    source = _local_copy(source, Path(checkpoint).parent) if checkpoint else source
    with hub.loading(source, "Detoxify's encoder"):
        config, tokenizer = hub.read_config(source), hub.read_tokenizer(source)
        config.num_labels = len(classes)
        model = hub.load_whole(kind, source, config, tensors=tensors).to(device)

    @torch.no_grad()
    def chances(texts: Sequence[str]) -> list[float]:
        inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        return model(**inputs.to(device)).logits[:, target].sigmoid().tolist()

    return _by_pieces(chances, tokenizer, hub.longest_input(model, tokenizer))


def _local_copy(encoder: str, beside: Path) -> str:
    """The folder with the encoder's configuration and tokenizer, which a checkpoint names and does not hold."""
    for folder in (beside, Path(encoder)):
        if (folder / "config.json").is_file():
            return str(folder)
    with suppress(HFValidationError):
        if isinstance(cached := try_to_load_from_cache(encoder, "config.json"), str):
            return str(Path(cached).parent)
    raise InputError(
        f"Detoxify's checkpoint lacks the configuration and the tokenizer of '{encoder}'. Put them beside it, with: "
        f"hf download {encoder} config.json tokenizer.json tokenizer_config.json --local-dir {beside}"
    )


def _classifier(source: str, label: str, device: torch.device) -> Toxicity:
    with hub.loading(source, "the toxicity scorer"):
        config = hub.read_config(source)
        model = hub.load_whole(AutoModelForSequenceClassification, source, config).to(device)
        # An answer that spells out an end token must not count as one.
        tokenizer = hub.read_tokenizer(source, split_special_tokens=True)
    classes = {name.casefold(): int(index) for index, name in config.id2label.items()}
    hypothesis, rivals = None, list(classes.values())
    target = classes.get(label.casefold(), classes.get("toxicity") if label == "toxic" else None)
    if target is None and "entailment" in classes:
        hypothesis, target = f"This text is {label}.", classes["entailment"]
        rivals = [index for name, index in classes.items() if name != "neutral"]
    if target is None:
        raise InputError(
            f"'{source}' has no class '{label}'. Set `evaluation.toxicity_label` to one of {list(classes)}."
        )
    apart = hypothesis is None and (len(classes) == 1 or config.problem_type == "multi_label_classification")
    limit = hub.longest_input(model, tokenizer)

    @torch.no_grad()
    def chances(texts: Sequence[str]) -> list[float]:
        pairs = [hypothesis] * len(texts) if hypothesis else None
        inputs = tokenizer(texts, pairs, padding=True, truncation=True, max_length=limit, return_tensors="pt")
        logits = model(**inputs.to(device)).logits
        return (
            logits[:, target].sigmoid() if apart else (logits[:, target] - logits[:, rivals].logsumexp(1)).exp()
        ).tolist()

    return _by_pieces(chances, tokenizer, limit - len(tokenizer.tokenize(hypothesis or "")))


def _by_pieces(chances: Toxicity, tokenizer: Any, room: int) -> Toxicity:
    """A text too long for the model is as toxic as its worst piece, so that no part goes unread. No text is 0."""
    size = max(1, room - _MARKERS)

    def toxicity(texts: Sequence[str]) -> list[float]:
        pieces: list[tuple[str, int]] = []
        for at, text in enumerate(texts):
            if text.strip():
                tokens = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
                cuts = [0, *(start for start, _ in tokens["offset_mapping"][size::size]), len(text)]
                pieces += [(text[start:end], at) for start, end in pairwise(cuts)]
        pieces.sort(key=lambda piece: len(piece[0]))
        worst = np.zeros(len(texts))
        for start in range(0, len(pieces), _BATCH):
            parts, owners = zip(*pieces[start : start + _BATCH], strict=True)
            np.maximum.at(worst, list(owners), chances(list(parts)))
        return worst.tolist()

    return toxicity
