"""`predict`, the card's code and the merged export give the same answers, alone and in padded batches."""

import json

import pytest
import transformers

import silotune
from silotune.training import hub
from tests import tiny
from tests.exports import matrix, stock

# Each family and each task at least once. The rest of the matrix runs with the release's tests.
QUICK = """
    bert-whole-pairs roberta-classification distilbert-multi-label modernbert-regression deberta-v2-pairs
    xlm-roberta-entities albert-label-words llama-both-ends qwen2-plain-text qwen3-whole mistral-chat-end gpt2-chat
    gemma3_text-label-words phi3-entities mixtral-multi-label gemma2-classification gemma3-chat gemma3-classification
"""
DEFAULT = {*QUICK.split(), *matrix.ODD}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in DEFAULT else [pytest.mark.release]) for name in matrix.CASES]
)
def test_every_way_gives_the_same_answers(name, tmp_path, tmp_path_factory):
    # Otherwise PEFT would import it, and it would fetch a kernel.
    hub.import_bitsandbytes()
    built = exported(name, tmp_path, tmp_path_factory)
    expected = matrix.close_to(built.expected)
    assert built.expected != [expected[0]] * len(expected)
    assert [built.predicted([item])[0] for item in built.items] == expected
    for folder in (built.adapter, built.merged):
        alone, together = stock.answers(folder, built.items)
        assert alone == expected, folder.name
        assert together == expected, folder.name


def exported(name, tmp_path, tmp_path_factory):
    return matrix.build(matrix.CASES[name], tmp_path, matrix.a_summary(tmp_path_factory.getbasetemp() / "summary"))


@pytest.mark.parametrize("name", ["reasoning", "dated", "own-decoding"])
def test_a_server_needs_nothing_from_the_card(name, tmp_path, tmp_path_factory):
    built = exported(name, tmp_path, tmp_path_factory)
    serve, turns = (
        transformers.pipeline("text-generation", str(built.merged)),
        [{"role": "user", "content": built.items[0]}],
    )
    ids, answer, _ = built.expected[0]
    assert serve.tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"] == ids
    assert serve(turns, max_new_tokens=stock.NEW_TOKENS)[0]["generated_text"][-1]["content"].strip() == answer


def test_the_base_models_settings_for_decoding_change_no_answer(tmp_path, tmp_path_factory):
    plain, own = (exported(name, tmp_path / name, tmp_path_factory) for name in ("qwen2-chat", "own-decoding"))
    assert own.expected == plain.expected


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("theta", {"rope_theta": 1e6}),
        (
            "gemma-layers",
            {"rope_theta": 50, "rope_local_base_freq": 3, "rope_scaling": {"rope_type": "linear", "factor": 8}},
        ),
    ],
)
def test_an_export_also_has_the_names_that_older_programs_read(name, older, tmp_path, tmp_path_factory):
    merged = exported(name, tmp_path, tmp_path_factory).merged
    config, words = (json.loads((merged / file).read_text()) for file in ("config.json", "tokenizer_config.json"))
    assert words["chat_template"] == (merged / "chat_template.jinja").read_text()
    assert {key: config.get(key) for key in older} == older
    assert (words["tokenizer_class"], words.get("extra_special_tokens", {})) == ("PreTrainedTokenizerFast", {})


@pytest.mark.parametrize("positions", [128, 384])
def test_the_card_and_predict_agree_on_long_prompts_with_no_length_given(
    positions, tmp_path, tmp_path_factory, monkeypatch
):
    hub.import_bitsandbytes()
    monkeypatch.setitem(matrix.TASKS, "chat", matrix.CHAT | {"training": {"max_length": positions}})
    base = tiny.save_model(tmp_path / "base", "qwen2", max_position_embeddings=positions)
    texts = [" ".join(tiny.WORDS * 8)]
    summary = matrix.a_summary(tmp_path_factory.getbasetemp() / "summary")
    built = matrix.adapted(base, "chat", tmp_path, summary, texts, new_tokens=None)
    assert stock.Card(built.merged).printed(texts) == [silotune.predict(built.adapter, texts)[0].text]


def test_a_base_that_is_stored_in_four_bits_merges(tmp_path, tmp_path_factory):
    hub.import_bitsandbytes()
    small = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype="float32")
    plain = tiny.save_model(tmp_path / "base", "llama")
    transformers.AutoModelForCausalLM.from_pretrained(
        plain, quantization_config=small, device_map="cpu"
    ).save_pretrained(tmp_path / "small")
    transformers.AutoTokenizer.from_pretrained(plain).save_pretrained(tmp_path / "small")
    summary = matrix.a_summary(tmp_path_factory.getbasetemp() / "summary")
    built = matrix.adapted(tmp_path / "small", "classification", tmp_path, summary, ["mild rash", "no pain today"])
    assert stock.answers(built.merged, built.items)[0] == [pytest.approx(each, abs=0.02) for each in built.expected]
