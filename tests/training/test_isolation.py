"""Rows share passes, and yet no bit of one unit's gradient depends on another."""

from dataclasses import replace

import pytest
import torch

from silotune.privacy.plan import Plan
from silotune.training import isolation, lora
from silotune.training.cache import FrozenCache
from silotune.training.packing import Shape
from silotune.training.shapes import Shapes
from silotune.training.stacks import attention
from silotune.training.trainer import batch_total
from tests.training import rig

CLIP = 0.01
PLAN = Plan(10, 1.0, 1.0, CLIP, 100, 1)
SIZES = [1, 2, 1, 9] * 6


def isolated(model, task="classification", cache=None, device="cpu", precision="fp32", **tables):
    compute = {"device": device, "precision": precision, "micro_batch_tokens": 192 if device == "cpu" else 1024}
    return rig.learner(model, task, cache, compute, isolated=True, **tables)


def most_moved(learner, units):
    """By removing one unit, in clipping norms, under weights that magnify rounding."""
    crafted = 1000 * rig.flat(learner)
    whole = batch_total(learner, crafted, units, PLAN)
    assert whole.norm() > CLIP
    others = (batch_total(learner, crafted, units[:at] + units[at + 1 :], PLAN) for at in range(0, len(units), 5))
    return max((whole - each).norm().item() for each in others) / CLIP


def test_crafted_weights_break_batched_arithmetic_and_not_isolated(model_of):
    learner = isolated(model_of("bert"))
    units = rig.units(learner, sizes=[1] * 60)
    assert learner.backbone.shapes.sizes
    assert most_moved(learner, units) <= 1
    learner.isolated = False
    assert most_moved(learner, units) > 1.2


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("family", "task", "tables"),
    [
        ("bert", "classification", {}),
        ("roberta", "multi-label", {"training": {"pooling": "native"}}),
        ("distilbert", "classification", {"training": {"mode": "head"}}),
        ("gpt2", "classification", {"lora": {"layers": 1}}),
        ("mistral", "generation", {}),
        ("bert", "entities", {"training": {"max_length": 16}}),
        ("roberta", "classification", {"training": {"max_length": 16, "keep": "all"}, "lora": {"rank": 3}}),
    ],
)
def test_a_units_gradient_has_the_same_bits_in_any_company(model_of, device, precision, family, task, tables):
    learner = isolated(model_of(family), task, FrozenCache(10), device, precision, **tables)
    units, crafted = rig.units(learner, sizes=SIZES), 30 * rig.flat(learner)

    def gradients(some):
        return torch.cat([matrix.clone() for matrix, _ in learner.unit_gradients(crafted, some)])

    together = gradients(units)
    assert learner.backbone.shapes.sizes
    learner.cache = None
    assert together.isfinite().all()
    assert torch.equal(together, torch.cat([gradients([unit]) for unit in units]))
    assert torch.equal(together, gradients(units[::-1]).flip(0))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("family", "task"), [("bert", "classification"), ("llama", "generation")])
def test_an_error_or_a_nan_in_one_unit_changes_no_other(model_of, caplog, precision, family, task):
    learner = isolated(model_of(family), task, precision=precision)
    units, (raising, poisoned) = rig.units(learner), rig.units(learner, sizes=[3, 2], seed=1)
    used = {token for unit in [*units, raising, poisoned] for example in unit for token in example.ids}
    poison = next(token for token in range(10, 300) if token not in used)
    assert learner.backbone.shapes.sizes
    embeddings = learner.backbone.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, ids, out: out.masked_fill((ids[0] == poison)[..., None], torch.nan))
    raising[1], poisoned[1] = (
        replace(unit[1], ids=(token, *unit[1].ids[1:])) for unit, token in ((raising, 10**6), (poisoned, poison))
    )
    without = batch_total(learner, rig.flat(learner), units, PLAN)
    assert without.norm() > CLIP
    for others in ([poisoned, *units], [*units[:3], raising, poisoned, *units[3:]]):
        assert (batch_total(learner, rig.flat(learner), others, PLAN) - without).norm() < 1e-12 * CLIP
    assert caplog.text.count("counts as zero") == 1


def nudged(values, where):
    """The last bit is changed, as another order of additions would."""
    return torch.where(where[:, None], torch.nextafter(values, 2 * values), values)


def test_a_shape_that_rounds_differently_is_left_out(model_of, monkeypatch):
    def product(inputs, *given):
        return torch.nn.functional.linear(nudged(inputs, torch.tensor([len(inputs) == 128])), *given)

    monkeypatch.setattr(lora, "linear", product)
    assert isolated(model_of("bert")).backbone.shapes.sizes == (64, 192)


def test_a_frozen_product_that_adds_in_another_order_is_found_in_bf16(model_of, monkeypatch):
    def product(inputs, weight, bias=None):
        if len(inputs) != 128 or len(weight) <= 4:
            return torch.nn.functional.linear(inputs, weight, bias)
        halves = (x @ w.T for x, w in zip(inputs.float().chunk(2, 1), weight.float().chunk(2, 1), strict=True))
        return (sum(halves) + (0 if bias is None else bias)).to(inputs)

    for module in (lora, isolation):
        monkeypatch.setattr(module, "linear", product)
    sizes = isolated(model_of("bert"), precision="bf16").backbone.shapes.sizes
    assert sizes
    assert 128 not in sizes


def test_a_kernel_that_lets_a_nan_reach_the_next_token_is_found(model_of, monkeypatch):
    def product(inputs, *given, **named):
        return torch.nn.functional.linear(inputs + 0 * inputs.roll(1, 0), *given, **named)

    monkeypatch.setattr(isolation, "linear", product)
    assert not isolated(model_of("bert")).backbone.shapes.sizes


@pytest.mark.parametrize("fault", ["forward", "backward", "activation", "low rank"])
def test_where_a_position_matters_every_row_gets_its_own_pass(model_of, monkeypatch, caplog, fault):
    learner = isolated(model_of("llama"), precision="fp32" if fault in ("forward", "backward") else "bf16")
    mlp = learner.backbone.model.base_model.layers[-1].mlp

    def last(values):
        flat = values.reshape(-1, values.shape[-1])
        return nudged(flat, torch.arange(len(flat)) == len(flat) - 1).view_as(values)

    if fault == "forward":
        mlp.register_forward_hook(lambda _, inputs, out: out + (last(out.detach()) - out.detach()))
    elif fault == "backward":
        mlp.register_full_backward_pre_hook(lambda _, upstream: (last(upstream[0]),))
    elif fault == "activation":
        # In fp32 only, as a difference that bf16 nearly always rounds away.
        mlp.act_fn.register_forward_hook(
            lambda _, inputs, out: out + (last(out.detach()) - out.detach()) if out.dtype == torch.float32 else out
        )
    else:
        # The last token's terms are added in the opposite order.
        def product(x, weight):
            return torch.cat([x[:-1] @ weight.T, (x[-1:, None].float() * weight).flip(2).cumsum(2)[..., -1].to(x)])

        monkeypatch.setattr(isolation, "linear", product)
    rows = [row for unit in rig.units(learner) for row in unit]
    assert [len(batch) for _, batch in learner.backbone.batches(rows, True)] == [1] * len(rows)
    assert isolation.ROW_BY_ROW in caplog.text


def test_the_check_is_made_again_for_another_number_of_threads(model_of, monkeypatch):
    backbone = isolated(model_of("bert")).backbone
    first = backbone.shapes
    assert backbone.shapes is first
    monkeypatch.setattr(torch, "get_num_threads", lambda: 99)
    assert backbone.shapes is not first


def test_passes_have_only_the_public_shapes():
    lengths = [(7 * at) % 40 + 1 for at in range(300)] + [200, 1, 129]
    cuts = list(Shapes((64, 128), 8).cut(lengths))
    assert [length for span, _ in cuts for length in lengths[span]] == lengths
    assert all(sum(lengths[span]) <= shape.tokens and len(lengths[span]) <= 8 for span, shape in cuts)
    assert {shape.tokens for span, shape in cuts if max(lengths[span]) <= 128} == {64, 128}
    assert [(lengths[span], shape) for span, shape in cuts if shape.tokens > 128] == [
        ([200], Shape(256, 8)),
        ([129], Shape(192, 8)),
    ]


@pytest.mark.parametrize(("causal", "window"), [(False, None), (False, 4), (True, None), (True, 4)])
def test_plain_attention_equals_the_fused_kernel(model_of, causal, window):
    learner = isolated(model_of("bert"))
    rows = [row for unit in rig.units(learner, sizes=[6]) for row in unit]
    batch, generator = learner.backbone.batch(rows, True, Shape(192, 32)), torch.Generator().manual_seed(0)
    inputs = [torch.randn(192, heads, 8, generator=generator).requires_grad_() for heads in (4, 2, 2)]
    upstream = torch.randn(192, 32, generator=generator)
    plain = attention.PlainAttention.apply(*inputs, batch, 0.3, causal, window).flatten(1)
    fused = attention.attend(*inputs, batch, 0.3, causal=causal, window=window)
    torch.testing.assert_close(plain, fused)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs, upstream) for each in (plain, fused)))
