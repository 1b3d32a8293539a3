"""A digest of a base model, by which sites confirm that they hold the same one."""

import hashlib
import json
from functools import lru_cache

import torch

from silotune.training import hub
from silotune.training.stored import StoredTensors

_INCIDENTAL = ("transformers_version", "_name_or_path", "architectures", "dtype", "torch_dtype")


@lru_cache(maxsize=4)
def backbone_digest(source: str) -> str:
    """Of the weights, the configuration and the vocabulary. How the weights are cut into files does not matter."""
    stored, tensors = StoredTensors(source), {}
    with hub.loading(source, "the weights"):
        for name in stored.shapes:
            value = stored.read(name)
            content = hashlib.sha256(value.reshape(-1).view(torch.uint8).numpy().data).hexdigest()
            tensors[name] = [str(value.dtype), list(value.shape), content]
        config = hub.stored_config(source)
    with hub.loading(source, "the tokenizer"):
        vocabulary = hub.read_tokenizer(source).get_vocab()
    settings = {key: value for key, value in config.items() if key not in _INCIDENTAL}
    parts = [tensors, settings, vocabulary]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
