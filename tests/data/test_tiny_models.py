import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from tests import tiny


@pytest.mark.parametrize("family", tiny.FAMILIES + tiny.OTHERS)
def test_checkpoint_loads_back_and_depends_on_its_input(tmp_path, family):
    folder = tiny.save_model(tmp_path, family)
    built, loaded = tiny.tokenizer(family), AutoTokenizer.from_pretrained(folder)
    text = "Chest pain since 3 days,\nno fever. Café"
    assert loaded(text, "rest") == built(text, "rest")
    assert (loaded.special_tokens_map, loaded.chat_template) == (built.special_tokens_map, built.chat_template)

    model = AutoModel.from_pretrained(folder)
    assert model.config.vocab_size == len(loaded)
    first, second = (model(**loaded(note, return_tensors="pt"))[0][0, -1] for note in ("no pain", "chest pain"))
    assert not torch.allclose(first, second, atol=1e-2)


def test_weights_are_seeded_and_leave_the_global_generator_alone(tmp_path):
    before = torch.random.get_rng_state()
    first = tiny.save_model(tmp_path / "a", "llama")
    assert torch.equal(torch.random.get_rng_state(), before)
    torch.rand(1)
    second = tiny.save_model(tmp_path / "b", "llama")
    assert (first / "model.safetensors").read_bytes() == (second / "model.safetensors").read_bytes()
