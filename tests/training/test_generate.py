import pytest
import torch

from silotune.training.inference import generate
from silotune.training.weights import flatten
from tests import tiny
from tests.training import rig


@pytest.mark.parametrize("family", tiny.CAUSAL)
def test_answers_in_a_batch_equal_stock_ones_whenever_each_ends(model_of, family):
    learner = rig.learner(model_of(family), "generation")
    weights = {name: 8 * value for name, value in rig.weights(learner).items()}
    prompts = [example for unit in rig.units(learner, (1,) * 8) for example in unit]
    backbone, tokenizer = learner.backbone, learner.architecture.tokenizer
    with backbone.adapted(flatten(learner.architecture, weights)):
        alone = [
            backbone.model.generate(
                input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=20, eos_token_id=-1, do_sample=False
            )[0, ids.shape[1] :].tolist()
            for ids in (torch.tensor([prompt.ids]) for prompt in prompts)
        ]
    stops = [alone[0][2], alone[1][11]]
    ends = [next((at for at, token in enumerate(row) if token in stops), None) for row in alone]
    assert len({None if end is None else end // 8 for end in ends}) > 1
    expected = [
        (tokenizer.decode(row[:end], skip_special_tokens=True).strip(), end is not None)
        for row, end in zip(alone, ends, strict=True)
    ]
    read = []
    backbone.model.get_input_embeddings().register_forward_hook(lambda _, given, __: read.append(given[0].shape))
    assert generate(learner, weights, prompts, stops, 20) == expected
    assert ({width for _, width in read[1:]}, read[-1][0] < read[0][0]) == ({1}, True)


def test_the_output_layer_is_given_no_strided_view(model_of):
    learner = rig.learner(model_of("gpt2"), "generation")
    prompts = [example for unit in rig.units(learner, (1,) * 4) for example in unit]
    packed = []
    head = learner.backbone.model.get_output_embeddings()
    head.register_forward_hook(lambda _, given, __: packed.append(given[0].is_contiguous()))
    generate(learner, rig.weights(learner), prompts, [0], 2)
    assert set(packed) == {True}
