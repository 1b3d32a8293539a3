"""The weights between a backbone and its head. They are set by rule, never trained, and saved with the adapter.

transformers puts a random square matrix before most classifiers. Training it would spread the noise over a further
half a million weights, and leaving it random blurs the features, so it becomes an identity.

The mean of a text's tokens is a much better feature under noise than its first token, which is all that the stock
encoder classes read. So the model ends in a pooling layer: an ordinary layer whose queries are zero, which makes
attention uniform, whose values pass through, and whose feed-forward part is off. Stock code then computes the mean.
"""

from typing import Any

import torch

from silotune.training.stacks.bert import ENCODERS, MEAN_GAIN

APPENDS_POOLING = ("bert",)
"""Families to which PEFT can add a layer. In the others, the pooling layer takes the place of the last one."""

# Keeps unit-variance features in the nearly straight part of tanh.
_DENSE_GAIN = 0.25
# Lifts them clear of a ReLU's corner.
_RELU_LIFT = 1.0


def fixed_modules(model: Any, head: str, mean_pooling: bool) -> dict[str, float]:
    """Each module to overwrite, with the multiple of the identity that it becomes."""
    backbone = f"{model.base_model_prefix}."
    gains = {
        name: _DENSE_GAIN if isinstance(module, torch.nn.Linear) else 1.0
        for name, module in model.named_modules()
        if name != head
        and (not name.startswith(backbone) or name.startswith(f"{backbone}pooler"))
        and any(True for _ in module.parameters(recurse=False))
    }
    if mean_pooling:
        names = ENCODERS[model.config.model_type]
        parts = {names.query: 0.0, names.value: 1.0, names.mix: MEAN_GAIN, names.down: 0.0}
        parts |= {names.first_norm: 1.0, names.second_norm: 1.0}
        gains |= {f"{pooling_layer(model.config)}.{part}": gain for part, gain in parts.items()}
    return gains


def pooling_layer(config: Any) -> str:
    return f"{ENCODERS[config.model_type].layers}.{config.num_hidden_layers - 1}"


def fixed_weights(model: Any, gains: dict[str, float]) -> dict[str, torch.Tensor]:
    names = ENCODERS.get(model.config.model_type)
    lifted = names.dense if names and names.squash is torch.relu else None
    weights = {}
    for module, gain in gains.items():
        for name, parameter in model.get_submodule(module).named_parameters(recurse=False):
            if name == "bias":
                value = torch.full(parameter.shape, _RELU_LIFT if module == lifted else 0.0)
            else:
                value = gain * (torch.eye(*parameter.shape) if parameter.ndim == 2 else torch.ones(parameter.shape))
            weights[f"{module}.{name}"] = value
    return weights
