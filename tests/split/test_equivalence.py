"""With the defences off, the split model over real gRPC is the stock model."""

import peft
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from silotune.schema.run import AdapterInfo
from silotune.schema.split import Cut
from silotune.split import sessions
from silotune.split.inference import greedy_tokens
from silotune.split.jobs import read_examples
from silotune.split.layers import Layers
from silotune.split.step import accumulate, micro_batches
from silotune.training.adapter import save_adapter
from tests import tiny
from tests.split.rig import FP32, client_of, randomise, server, write_job


@pytest.fixture
def server_tensors(monkeypatch):
    """The latest session's, since the protocol has no way to ask for a gradient."""
    found = {}

    class Seen(sessions.Session):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            found.update(self.tuning.tensors)

    monkeypatch.setattr(sessions, "Session", Seen)
    return found


def stock_model(client, folder):
    job, weights = client.job, client.weights()
    auto = (
        transformers.AutoModelForCausalLM
        if job.task == "generation"
        else transformers.AutoModelForSequenceClassification
    )
    model = auto.from_pretrained(job.model, pad_token_id=client.architecture.config.pad_token_id)
    if job.training.mode == "full":
        for name, change in weights.items():
            model.get_parameter(name).data += torch.from_numpy(change)
        return model.eval()
    folder.mkdir()
    save_adapter(folder, AdapterInfo(recipe=job.recipe, columns=job.data.columns), weights)
    return peft.PeftModel.from_pretrained(model, folder, is_trainable=True).eval()


def stock_loss(model, examples):
    losses = []
    for example in examples:
        ids, targets = torch.tensor(example.ids), torch.tensor(example.targets, dtype=torch.long)
        logits = model(input_ids=ids[None]).logits[0]
        if example.targets:
            losses.append(cross_entropy(logits[targets - 1], ids[targets], reduction="none"))
        else:
            losses.append(cross_entropy(logits, torch.tensor(example.record.label))[None])
    return torch.cat(losses).mean()


def assert_same_gradients(client, server_tensors, folder):
    randomise(client)
    examples = read_examples(client.job).train[:5]
    loss = accumulate(client, 0, micro_batches(examples, 2))
    model = stock_model(client, folder)
    expected = stock_loss(model, examples)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    theirs = {
        name.removeprefix("base_model.model.").replace(".modules_to_save", "").replace(".default", ""): weight.grad
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }
    ours = client.tuning.tensors | client.head.tensors | server_tensors
    assert server_tensors.keys() == client.trunk_shapes().keys() != set()
    assert client.architecture.full or ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert theirs[name].any()
        torch.testing.assert_close(tensor.grad, theirs[name], rtol=1e-3, atol=1e-5)
    return model, examples


@pytest.mark.parametrize(
    ("family", "task", "mode"),
    [
        ("gpt2", "classification", "lora"),
        ("gpt2", "generation", "full"),
        ("llama", "generation", "lora"),
        ("llama", "classification", "lora"),
        ("qwen2", "classification", "lora"),
        ("qwen3", "generation", "lora"),
        ("mistral", "generation", "lora"),
        ("mixtral", "generation", "lora"),
        ("mixtral", "generation", "full"),
    ],
)
def test_loss_gradients_and_answers_are_the_stock_models(model_of, tmp_path, server_tensors, family, task, mode):
    job = write_job(tmp_path, model_of(family), task, training={"mode": mode})
    with server(model_of(family), tmp_path / "state") as address, client_of(job, address) as client:
        model, examples = assert_same_gradients(client, server_tensors, tmp_path / "adapter")
        if task == "generation":
            settings = transformers.GenerationConfig(
                max_new_tokens=6, min_new_tokens=0, eos_token_id=[10**6], pad_token_id=0
            )
            for example, answer in zip(examples, greedy_tokens(client, examples, (), 6), strict=True):
                ids = torch.tensor([example.ids])
                stock = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), generation_config=settings)
                assert answer == stock[0, len(example.ids) :].tolist()


@pytest.mark.parametrize(("front", "back"), [(2, 0), (1, 2)])
def test_a_client_may_cut_deeper_than_the_server(tmp_path, monkeypatch, server_tensors, front, back):
    shape = tiny._shape("llama") | {"num_hidden_layers": 4, "tie_word_embeddings": False}
    monkeypatch.setattr(tiny, "_shape", lambda _: shape)
    model = str(tiny.save_model(tmp_path / "model", "llama"))
    job = write_job(tmp_path, model, "generation", cut={"front": front, "back": back})
    with server(model, tmp_path / "state", cut=Cut(front=1, back=0)) as address, client_of(job, address) as client:
        assert_same_gradients(client, server_tensors, tmp_path / "adapter")


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_each_side_holds_only_its_own_weights(model_of, family):
    def count(model):
        return sum(weight.numel() for weight in model.parameters())

    whole = transformers.AutoModelForCausalLM.from_pretrained(model_of(family))
    client, trunk = (
        Layers(model_of(family), [0, 2], FP32, ends=True, vocabulary=True),
        Layers(model_of(family), [1], FP32),
    )
    assert all(".1." in name for name, _ in trunk.model.named_parameters())
    assert not any(".1." in name for name, _ in client.model.named_parameters())
    assert count(client.model) + count(trunk.model) == count(whole)
