import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import GPT2Model, PreTrainedModel

from silotune.training import hub


def test_two_threads_that_load_at_once_leave_the_process_as_it_was(model_of, monkeypatch):
    source, post_init = model_of("gpt2"), GPT2Model.post_init
    first_inside, second_inside, first_done = threading.Event(), threading.Event(), threading.Event()

    def load():
        return hub.load_model(source, hub.load_config(source, "generation", 0), "generation", torch.bfloat16)

    def worst_order(model):
        """If it can, the second load begins inside the first and ends after it."""
        if first_inside.is_set():
            second_inside.set()
            first_done.wait(30)
        else:
            first_inside.set()
            second_inside.wait(1)
        post_init(model)

    monkeypatch.setattr(GPT2Model, "post_init", worst_order)
    # So that a failure here spoils no other test.
    monkeypatch.setattr(PreTrainedModel, "tie_weights", PreTrainedModel.tie_weights)
    try:
        with ThreadPoolExecutor(2) as pool:
            first = pool.submit(load)
            first.add_done_callback(lambda _: first_done.set())
            assert first_inside.wait(30)
            loaded = [pool.submit(load).result(), first.result()]
        assert torch.get_default_dtype() == torch.float32
    finally:
        torch.set_default_dtype(torch.float32)
    for model, absent in [*loaded, load()]:
        assert not absent
        assert model.lm_head.weight is model.transformer.wte.weight
