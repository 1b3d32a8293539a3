"""The A that private generation fits on public text, held to what stock PEFT computes with it."""

import numpy as np
import pytest
import torch

from silotune.training.fitted_a import TOKEN_GRADIENT, fitted_a
from silotune.training.weights import initial_weights
from tests.training import rig


def fitted(learner):
    return fitted_a(learner, initial_weights(learner.architecture, 0))


def on_the_probe(learner, weights, folder, monkeypatch):
    """By B's name: what A gives for each token but a text's first, and the mean square of a token's gradient."""
    monkeypatch.setattr(rig, "weights", lambda _: weights)
    model, parameters = rig.stock_model(learner, folder)
    names = {id(parameter): name for name, parameter in parameters.items()}
    seen, found = [], {}
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and "lora_B" in names.get(id(module.weight), ""):
            module.register_forward_hook(lambda each, given, out: seen.append((names[id(each.weight)], given[0], out)))
    for row in learner.backbone.probe:
        seen.clear()
        ids = torch.tensor(row.ids)
        loss = torch.nn.functional.cross_entropy(model(input_ids=ids[None]).logits[0, 1:-1], ids[2:], reduction="sum")
        for (name, low, _), upstream in zip(seen, torch.autograd.grad(loss, [out for *_, out in seen]), strict=True):
            lows, squares = found.setdefault(name, ([], []))
            lows.append(low[0, 1:].detach())
            squares.append((low[0].square().sum(1) * upstream[0].square().sum(1)).detach())
    return {name: (torch.cat(lows), float(torch.cat(squares).mean())) for name, (lows, squares) in found.items()}


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_every_layer_reads_white_features_and_has_an_equal_share(model_of, tmp_path, monkeypatch, family):
    learner = rig.learner(model_of(family), "generation", lora={"alpha": 12})
    weights = initial_weights(learner.architecture, 0) | fitted(learner)
    found = on_the_probe(learner, weights, tmp_path, monkeypatch)
    assert len(found) == len(learner.architecture.adapted)
    for low, _ in found.values():
        moments = low.T @ low
        np.testing.assert_allclose(moments / moments[0, 0], np.eye(4), atol=1e-2)
    shares = np.array([square for _, square in found.values()]) * len(found) / TOKEN_GRADIENT**2
    # A layer that public text hardly reaches, as attention's queries in a random model, may have less.
    assert (np.median(shares), shares.max()) == pytest.approx((1, 1), rel=1e-2)


def test_sites_that_round_differently_find_the_same_a(model_of):
    exact, rough = (
        fitted(rig.learner(model_of("llama"), "generation", compute={"precision": precision}))
        for precision in ("fp32", "bf16")
    )
    errors = [np.linalg.norm(rough[name] - value) / np.linalg.norm(value) for name, value in exact.items()]
    assert 0 < np.median(errors) < 0.1


@pytest.mark.parametrize("compute", [{"checkpointing": True}, {"stream": True}])
def test_ways_to_save_memory_change_nothing(model_of, compute):
    plain, saving = (
        fitted(rig.learner(model_of("llama"), "generation", compute=each, lora={"layers": 1})) for each in ({}, compute)
    )
    for name, value in plain.items():
        assert np.linalg.norm(saving[name] - value) < 1e-2 * np.linalg.norm(value)


def test_a_rank_above_the_width_of_a_layer_is_filled(model_of):
    learner = rig.learner(model_of("llama"), "generation", lora={"rank": 200, "layers": 1})
    drawn = initial_weights(learner.architecture, 0)
    for name, value in fitted(learner).items():
        assert (value.shape, value.dtype, bool(np.isfinite(value).all())) == (drawn[name].shape, np.float32, True)
