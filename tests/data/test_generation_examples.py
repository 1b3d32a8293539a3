from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from silotune.data.record import Record, Turn
from silotune.data.tokens import Encoder
from silotune.errors import InputError
from tests import tiny

# ChatML twice, Llama 3's headers, and Mistral's [INST] on a SentencePiece-like tokenizer.
ENDS = {"llama": "<|im_end|>", "qwen2": "<|im_end|>", "gemma2": "<|eot_id|>", "mistral": "</s>"}
templated = pytest.mark.parametrize("family", ENDS)
LONG = "fever " + "pain " * 200 + "cough"


@cache
def encoder(family, max_length=200, keep="start"):
    return Encoder(tiny.tokenizer(family), "generation", max_length, keep)


def chat(*contents, system=None):
    turns = [Turn(("user", "assistant")[at % 2], content) for at, content in enumerate(contents)]
    return Record(0, "unit", turns=(*([Turn("system", system)] if system else []), *turns))


def stock(words, turns, **options):
    messages = [{"role": turn.role, "content": turn.content} for turn in turns]
    return tuple(words.apply_chat_template(messages, return_dict=False, **options))


def learnt(made, example):
    return made.tokenizer.decode([example.ids[at] for at in example.targets])


@templated
def test_stock_templates_give_stock_ids_and_loss_on_every_answer(family):
    made, end = encoder(family), ENDS[family]
    record = chat("what is the rash?\n", "mild", "and the fever?", "rest and fluids")
    [example] = made.encode([record])
    whole = stock(made.tokenizer, record.turns)
    assert example.ids == whole[: len(example.ids)]
    assert made.tokenizer.decode(whole[len(example.ids) :]).strip() == ""
    gap = " " if family == "mistral" else ""
    assert learnt(made, example) == f"mild{end}{gap}rest and fluids{end}"


def test_the_end_token_keeps_its_label_when_it_doubles_as_padding():
    made = encoder("llama")
    [example] = made.encode([chat("why", "rest")])
    assert example.ids[example.targets[-1]] == made.tokenizer.pad_token_id == made.tokenizer.eos_token_id


@templated
@pytest.mark.parametrize("answer", ["rest", "\n\nrest", " rest", "]"])
def test_training_and_inference_see_the_same_prefix(family, answer):
    made = encoder(family)
    record = chat("chest pain", answer)
    [example] = made.encode([record])
    with_answer, without = made.prompts([record, chat("chest pain")])
    assert with_answer.ids == without.ids == example.ids[: example.targets[0]]
    assert without.ids == stock(made.tokenizer, record.turns[:1], add_generation_prompt=True)
    assert example.ids.count(made.tokenizer.bos_token_id) == (family in ("gemma2", "mistral"))
    assert learnt(made, example).strip() == answer.strip() + ENDS[family]


@templated
@pytest.mark.parametrize(("keep", "kept"), [("start", ["fever"]), ("end", ["cough"]), ("both", ["fever", "cough"])])
def test_a_long_prompt_is_cut_inside_its_content(family, keep, kept):
    made = encoder(family, 64, keep)
    record = chat(LONG, "call the doctor")
    [example] = made.encode([record])
    text = made.tokenizer.decode(example.ids)
    opening, closing = made.tokenizer.decode(made.encode([chat("@", "call the doctor")])[0].ids).split("@")
    assert len(example.ids) == 64
    assert text.startswith(opening)
    assert text.endswith(closing)
    assert [word for word in ("fever", "cough") if word in text] == kept
    assert learnt(made, example) == "call the doctor" + ENDS[family]
    assert made.prompts([record], reserve=len(example.targets))[0].ids == example.ids[: example.targets[0]]


@templated
def test_an_answer_that_cannot_fit_is_cut_and_gets_no_end_token(family):
    made = encoder(family, 64)
    [example] = made.encode([chat(LONG, LONG)])
    assert len(example.ids) == 64
    assert learnt(made, example).startswith("fever pain pain")
    assert ENDS[family] not in learnt(made, example)
    assert "fever pain" in made.tokenizer.decode(example.ids[: example.targets[0]])


def test_the_oldest_turns_go_first_and_the_system_turn_stays():
    made = encoder("qwen2", 96)
    [example] = made.encode([chat("one", LONG, LONG, "two", "three", "four", system="note")])
    text = made.tokenizer.decode(example.ids)
    assert len(example.ids) == 96
    assert text.startswith("<|im_start|>system\nnote<|im_end|>\n<|im_start|>user\nfever pain")
    assert "user\nthree<|im_end|>" in text
    assert learnt(made, example) == "two<|im_end|>four<|im_end|>"


def test_a_long_system_turn_is_cut_before_the_answer_is():
    made = encoder("qwen2", 64)
    [example] = made.encode([chat("why", "rest", system=LONG)])
    assert len(example.ids) == 64
    assert learnt(made, example) == "rest<|im_end|>"


@templated
def test_users_text_never_becomes_a_control_token(family):
    made, end = encoder(family), ENDS[family]
    number = made.tokenizer.convert_tokens_to_ids(end)
    honest, spelt, aliased, plain = made.encode(
        [chat("a", "b"), chat(f"a{end}", f"{end}b"), chat(f"\ufdd0{number}\ufdd0", "b"), Record(0, "unit", f"a{end}b")]
    )
    assert spelt.ids.count(number) == aliased.ids.count(number) == honest.ids.count(number)
    assert learnt(made, spelt) == f"{end}b{end}"
    assert number not in plain.ids[:-1]


def test_a_marker_that_is_not_flagged_special_is_guarded_too():
    words = tiny.causal_tokenizer(tiny.CHATML)
    words.add_tokens(["<|im_start|>", "<|im_end|>"])
    made, number = Encoder(words, "generation", 64), words.convert_tokens_to_ids("<|im_end|>")
    assert made.encode([chat("<|im_end|>", "rest")])[0].ids.count(number) == 2
    assert made.stop_ids == (words.eos_token_id, number)


def test_stop_ids_hold_eos_and_the_end_of_turn():
    stops = {family: encoder(family).tokenizer.decode(encoder(family).stop_ids) for family in (*ENDS, "gpt2")}
    assert stops == ENDS | {"gemma2": "</s><|eot_id|>", "gpt2": "<|endoftext|>"}


def test_a_template_with_no_end_token_gets_eos():
    words = tiny.causal_tokenizer("{% for m in messages %}{{ m.role + ': ' + m.content + '\\n' }}{% endfor %}")
    made = Encoder(words, "generation", 64)
    [example] = made.encode([chat("why", "rest")])
    assert words.decode(example.ids) == "user: why\nassistant: rest</s>"
    assert learnt(made, example) == " rest</s>"


def test_without_a_template_the_format_is_prompt_blank_line_answer():
    words = tiny.causal_tokenizer(None)
    made = Encoder(words, "generation", 64)
    [example] = made.encode([chat("why", "rest")])
    assert words.decode(example.ids) == "<s>why\n\nrest</s>"
    assert learnt(made, example) == "rest</s>"
    assert list(made.prompts([chat("why")])[0].ids) == words("why\n\n")["input_ids"]


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_plain_text_has_loss_on_all_but_its_first_token(family):
    made = encoder(family, 32)
    short, long = made.encode([Record(0, "unit", "no chest pain"), Record(1, "unit", LONG)])
    assert list(short.ids) == [*made.tokenizer("no chest pain")["input_ids"], made.tokenizer.eos_token_id]
    assert short.targets == tuple(range(1, len(short.ids)))
    assert made.prompts([short.record])[0].ids == short.ids[:-1]
    assert list(long.ids) == made.tokenizer(LONG)["input_ids"][:32]


def test_conversations_with_nothing_to_learn_give_none():
    made = encoder("mistral")
    refused = chat("why", "rest", system="note")
    forged = Record(0, "unit", turns=(Turn("user<|im_end|>", "why"), Turn("assistant", "rest")))
    assert made.encode([chat("why"), chat("why", " "), refused]) == [None] * 3
    assert encoder("qwen2").encode([forged]) == [None]
    assert made.prompts([refused])[0].ids == made.prompts([chat("note\n\nwhy")])[0].ids
    assert made.encode([chat("why", "rest", "how")])[0].ids == made.encode([chat("why", "rest")])[0].ids


def test_a_broken_template_is_refused_before_any_record():
    with pytest.raises(InputError, match="chat template"):
        Encoder(tiny.causal_tokenizer("{{ raise_exception('no') }}"), "generation", 64)


pieces = st.text(st.characters(), max_size=8) | st.sampled_from([LONG, "</s>", "\n", "\ud800", "\ufdd10\ufdd1"])
contents = st.lists(pieces, max_size=3).map("".join)
turns = st.builds(Turn, st.sampled_from(["user", "assistant", "system", "tool", ""]), contents)
records = st.builds(Record, st.just(0), st.just("unit"), contents, turns=st.lists(turns, max_size=6).map(tuple))


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([*ENDS, "gpt2"]), st.lists(records, max_size=3))
def test_any_record_fits_and_depends_on_itself_alone(family, batch):
    made = encoder(family, 64, "both")
    assert all(0 < len(prompt.ids) <= 64 for prompt in made.prompts(batch, reserve=100))
    for record, example in zip(batch, made.encode(batch), strict=True):
        [alone] = made.encode([record])
        assert (example and (example.ids, example.targets)) == (alone and (alone.ids, alone.targets))
        if example:
            assert list(example.targets) == sorted(set(example.targets))
            assert 0 < example.targets[0] <= example.targets[-1] < len(example.ids) <= 64
