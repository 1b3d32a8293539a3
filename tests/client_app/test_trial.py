"""A site that cannot compute a gradient says so before it spends anything."""

import pytest
import torch

from silotune.training.backbone import load_backbone
from silotune.training.classifier import Classifier
from tests.client_app.operator import Operator


@pytest.fixture(autouse=True)
def fresh_model():
    load_backbone.cache_clear()
    yield
    load_backbone.cache_clear()


def failing_from(monkeypatch, length, fail):
    backward = Classifier.backward

    def limited(self, flat, batch, shares, into, cache):
        backward(self, flat, batch, shares, into, cache)
        if max(batch.lengths) >= length:
            fail(into)

    monkeypatch.setattr(Classifier, "backward", limited)


def out_of_memory(_):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("kind", ["query", "train"])
@pytest.mark.parametrize("arithmetic", ["isolated", "batched"])
def test_rows_that_do_not_fit_are_refused_with_the_remedy(tmp_path, model_of, monkeypatch, kind, arithmetic):
    failing_from(monkeypatch, 200, out_of_memory)
    operator = Operator(tmp_path, model_of("bert"), policy={"arithmetic": arithmetic})
    answer = operator.send(kind, job={"training": {"max_length": 200}})
    assert (answer.kind, answer.rule, operator.charged()) == ("refused", "memory", 0)
    assert "`training.max_length`" in answer.reason
    assert operator.send("train", job={"training": {"max_length": 199}}, run="b" * 32).steps == operator.charged() > 0


@pytest.mark.parametrize("fail", [lambda _: 1 / 0, lambda into: into.matrix.fill_(torch.nan)])
def test_a_model_that_gives_no_gradient_is_refused(tmp_path, model_of, monkeypatch, fail):
    failing_from(monkeypatch, 1, fail)
    operator = Operator(tmp_path, model_of("bert"))
    assert (operator.send("train").rule, operator.charged()) == ("trial", 0)
