"""Each attack is run on a transcript that the test records, beside a control on which it must fail."""

import json
import random

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from silotune.api.split import open_run, split_train
from silotune.api.split_using import split_attack
from silotune.privacy.stream import SecureStream
from silotune.report.split import ATTACK_TITLES, attack_table
from silotune.schema.split import Defence
from silotune.schema.split_run import ATTACK_NAMES, CHECK_NAMES, Attacks
from silotune.split.attacks import denoising, labels, plain_sip, runner, sip
from silotune.split.attacks.knowledge import Knowledge
from silotune.split.attacks.runner import attack
from silotune.split.attacks.unmixing import NOTHING, balancing, gradient_directions, key_attack, with_cut_copies
from silotune.split.jobs import load_split_job
from silotune.split.mixing import draw_mixture
from silotune.split.transcript import read_transcript
from tests.split.rig import sentence, write_job


@pytest.fixture(autouse=True)
def briefly_trained(monkeypatch):
    monkeypatch.setattr(sip, "_STEPS", 8)
    monkeypatch.setattr(plain_sip, "_HIDDEN", 32)
    monkeypatch.setattr(plain_sip, "_LEAST_STEPS", 1)


@pytest.fixture
def plain_sip_trained(monkeypatch):
    monkeypatch.setattr(plain_sip, "_LEAST_STEPS", 150)


def recorded(folder, model, task, rows=12, data=None, **defence):
    training = {"learning_rate": 1e-3, "micro_batch_size": 6}
    job = write_job(
        folder, model, task, rows, defence=defence, training=training, data={"max_test_units": 1} | (data or {})
    )
    return split_train(job, local=True, record=True, out=folder / "run").folder


def test_every_attack_reads_undefended_traffic(command, model_of, tmp_path, plain_sip_trained):
    run = recorded(tmp_path, model_of("gpt2"), "generation")
    code, out, _ = command("split", "attack", run, "--searches", "2")
    assert code == 0
    scores = json.loads((run / "attacks.json").read_text())["rouge_l"]
    assert min(scores[name] for name in ("sip", "bisr", "span", "key")) > 0.8
    assert scores["sip_plain"] > scores["other_rows"] + 0.3
    assert min(scores["tag"], scores["lamp"]) > scores["unrelated"] + 0.2
    for text in (out, (run / "report.html").read_text()):
        assert "The server can recover the text" in text
        assert "no formal guarantee" in text


def test_the_span_and_key_attacks_undo_mixguard_and_need_the_right_traffic(model_of, tmp_path):
    run = recorded(tmp_path, model_of("gpt2"), "classification", mode="mixguard", support_weight=2.0)
    found = split_attack(run, searches=0)
    assert min(found.unmixed["span"], found.unmixed["key"]) > 0.8
    assert min(found.tokens["span"], found.tokens["key"]) > 0.8 > found.tokens["sip"]
    assert found.rouge_l["tag"] is None

    rows = read_transcript(run / "transcript")
    scrambled = [
        (type(seen)(torch.randn_like(seen.messages), seen.replies, seen.gradients), truth) for seen, truth in rows
    ]
    control = attack(open_run(run)[1], scrambled, 0, print)
    assert max(control.tokens.values()) < 0.2
    assert max(control.unmixed.values()) == 0


def test_dense_mixing_with_secret_supports_hinders_only_the_plain_sip(model_of, tmp_path, plain_sip_trained):
    chooser, defence = random.Random(1), {"mode": "mixguard", "mixing": "dense", "sources": 4}
    (tmp_path / "secret.txt").write_text("\n".join(sentence(chooser) for _ in range(300)))
    run = recorded(tmp_path, model_of("gpt2"), "classification", data={"supports": "secret.txt"}, **defence)
    # The server does not hold the supports, so the attacks must do without the file.
    (tmp_path / "secret.txt").unlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "_search", lambda *_: {})
        found = split_attack(run, searches=6)
    assert min(found.tokens[name] for name in ("span", "key", "key_once", "span_any_b", "key_any_b")) > 0.8
    assert found.tokens["sip_plain"] < 0.35


def test_messages_made_with_any_b_are_brought_to_weights_that_sum_to_one(model_of, tmp_path):
    torch.manual_seed(0)
    knowledge = Knowledge(load_split_job(write_job(tmp_path, model_of("gpt2"))), 32)
    for scale in (0.01, 1.0, -50.0):
        b, sources = scale * torch.randn(4, 4), knowledge.front(knowledge.guard.passages(4, 32))
        sums = (balancing(knowledge, torch.einsum("ms,std->mtd", b, sources)) @ b).sum(1)
        assert sums.tolist() == pytest.approx([1] * 4, abs=0.2)


def test_scores_stored_before_an_attack_was_added_still_make_a_table():
    old = Attacks(examples=1, searched=1, rouge_l={"span": 0.9, "unrelated": 0.1}, errors={}, tokens={}, unmixed={})
    assert [row[0] for row in attack_table(old).rows] == ["Span attack", "Check: an unrelated text"]
    assert set(ATTACK_TITLES) == {*ATTACK_NAMES, *CHECK_NAMES}


def test_with_no_gradients_there_is_no_key_and_no_label_to_find(model_of, tmp_path):
    found = split_attack(recorded(tmp_path, model_of("gpt2"), "classification", mode="hardened"), searches=1)
    assert found.rouge_l["key"] is found.labels is None
    assert found.rouge_l["span"] is not None


def test_under_noise_the_span_attack_takes_the_supports_away(model_of, tmp_path):
    defence = {"mode": "hardened", "activation_noise": 1.0, "support_weight": 2.0}
    found = split_attack(recorded(tmp_path, model_of("gpt2"), "classification", 24, **defence), searches=0)
    assert found.tokens["span"] > max(found.tokens["given_key"] - 0.25, found.tokens["sip"] + 0.1)


@torch.no_grad()
def test_the_beam_search_follows_the_evidence_and_without_any_the_language_model(model_of, tmp_path, monkeypatch):
    job = load_split_job(write_job(tmp_path, model_of("gpt2"), defence={"activation_noise": 0.1}))
    knowledge = Knowledge(job, 8)
    ids = knowledge.guard.passages(6, 8)
    hidden = knowledge.guard.noised(knowledge.front(ids))
    assert (denoising.likeliest_texts(knowledge, hidden, ids[:, 0]) == ids).float().mean() > 0.9

    monkeypatch.setattr(denoising, "_UNPREDICTABLE", 0.0)
    knowledge.table, knowledge.half_squares = 0 * knowledge.table, 0 * knowledge.half_squares
    settings = GenerationConfig(max_new_tokens=7, num_beams=4, eos_token_id=[10**6], pad_token_id=0)
    stock = AutoModelForCausalLM.from_pretrained(job.model).generate(
        ids[:, :1], generation_config=settings, attention_mask=torch.ones(6, 1)
    )
    assert torch.equal(denoising.likeliest_texts(knowledge, hidden, ids[:, 0]), stock)


def test_the_filling_is_found_from_the_gradient_or_from_the_public_text():
    text, public, gradients = torch.tensor([[1, 2, 3, 107, 108]]), torch.arange(100, 200), torch.zeros(1, 5, 4)
    gradients[0, 2] = 1
    for seen in (gradients, None):
        assert with_cut_copies(text, seen, public).tolist() == [text[0].tolist(), [1, 2, 3, NOTHING, NOTHING]]


def test_the_key_survives_noise_of_three_times_the_gradient():
    mixture, sources = draw_mixture(Defence(mode="mixguard"), 20, SecureStream(bytes(32))), torch.randn(20, 3, 32, 576)
    gradients = mixture.key.float()[:, :, None, None] * torch.randn(20, 1, 32, 576) + 3 * torch.randn(20, 3, 32, 576)
    directions = gradient_directions(list(gradients))
    for messages, gradient, private in zip(mixture.mix(sources), gradients, sources[:, 0], strict=True):
        assert (
            torch.cosine_similarity(key_attack(messages, gradient, directions)[0].flatten(), private.flatten(), 0)
            > 0.99
        )


def test_gradients_give_labels_away(model_of, tmp_path):
    rows = read_transcript(recorded(tmp_path, model_of("gpt2"), "classification", rows=66) / "transcript")
    gradients, known = [seen.gradients for seen, _ in rows], [truth.label for _, truth in rows]
    assert labels.score_groups(labels.cluster(gradients, 2), known, 2).accuracy > 0.9
    noise = [torch.randn(each.shape, generator=torch.Generator().manual_seed(at)) for at, each in enumerate(gradients)]
    assert labels.score_groups(labels.cluster(noise, 2), known, 2).accuracy < 0.75
