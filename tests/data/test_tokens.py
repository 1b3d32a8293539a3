import pytest

from silotune.data.record import Record, Turn
from silotune.data.tokens import Encoder
from silotune.errors import InputError
from tests import tiny

LONG = "one two three four five six seven eight nine ten"
TEXTS = [(LONG, None), ("no pain", None), (LONG, "rest"), ("rest", LONG), (LONG, LONG + " days"), ("no pain", "")]


def note(text, pair=None):
    return Record(0, "unit", text, pair)


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "llama", "mistral"])
@pytest.mark.parametrize(("keep", "side"), [("start", "right"), ("end", "left")])
def test_classification_equals_the_stock_call(family, keep, side):
    encoder = Encoder(tiny.tokenizer(family), "classification", 10, keep)
    stock = tiny.tokenizer(family)
    stock.truncation_side = side
    records = [note(*texts) for texts in TEXTS]
    assert not encoder.joins_pairs
    for record, example, prompt in zip(records, encoder.encode(records), encoder.prompts(records), strict=True):
        wanted = stock(record.text, record.pair, truncation=True, max_length=10)
        types = wanted.get("token_type_ids", [])
        assert example.record is record
        assert list(example.ids) == list(prompt.ids) == wanted["input_ids"]
        assert list(example.type_ids) == list(prompt.type_ids) == (types if any(types) else [])


def test_both_ends_are_kept_and_the_longer_text_gives_way():
    words = tiny.tokenizer("bert")
    examples = Encoder(words, "multi-label", 9, "both").encode([note(*texts) for texts in TEXTS[:5]])
    assert [words.decode(example.ids) for example in examples] == [
        "[CLS] one two three four eight nine ten [SEP]",
        "[CLS] no pain [SEP]",
        "[CLS] one two three nine ten [SEP] rest [SEP]",
        "[CLS] rest [SEP] one two three nine ten [SEP]",
        "[CLS] one two ten [SEP] one two days [SEP]",
    ]
    assert examples[2].type_ids == (0, 0, 0, 0, 0, 0, 0, 1, 1)


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_a_pair_with_no_separator_is_joined_by_a_newline(family):
    words = tiny.tokenizer(family)
    encoder = Encoder(words, "classification", 32)
    assert encoder.joins_pairs
    assert words.decode(encoder.encode([note("no pain", "rest")])[0].ids) == "no pain\nrest"


@pytest.mark.parametrize("task", ["classification", "generation"])
def test_an_empty_text_is_no_example_but_still_a_prompt(task):
    words = tiny.tokenizer("gpt2")
    encoder = Encoder(words, task, 32)
    assert encoder.encode([note("")]) == [None]
    assert encoder.prompts([note("")])[0].ids == (words.eos_token_id,)
    assert encoder.encode([]) == encoder.prompts([]) == []


def test_half_a_surrogate_pair_does_not_raise():
    words = tiny.tokenizer("roberta")
    [example] = Encoder(words, "classification", 32).encode([note("pain \ud83d", "\udc00")])
    assert words.decode(example.ids) == "<s>pain ?</s></s>?</s>"


def test_order_holds_across_batches():
    words = tiny.tokenizer("bert")
    records = [note(str(number), "rest" if number % 3 else None) for number in range(1100)]
    examples = Encoder(words, "classification", 16).encode(records)
    assert [list(example.ids) for example in examples] == [words(r.text, r.pair)["input_ids"] for r in records]


@pytest.mark.parametrize("task", ["classification", "generation"])
def test_the_tokenizer_is_saved_as_it_came(tmp_path, task):
    def saved(name):
        words.save_pretrained(tmp_path / name)
        return {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}

    words = tiny.tokenizer("llama")
    words.backend_tokenizer.enable_truncation(100)
    before = saved("before")
    chat = Record(0, "unit", LONG, turns=(Turn("user", LONG), Turn("assistant", "rest")))
    Encoder(words, task, 32, "end").encode([chat])
    assert saved("after") == before
    assert (words.truncation_side, words.backend_tokenizer.encode_special_tokens) == ("right", False)


@pytest.mark.parametrize(("family", "task"), [("bert", "classification"), ("qwen2", "generation")])
def test_a_length_that_the_markers_fill_is_refused(family, task):
    with pytest.raises(InputError, match=r"max_length is 3.*at least \d+"):
        Encoder(tiny.tokenizer(family), task, 3)


def test_generation_needs_an_end_token():
    with pytest.raises(InputError, match="end-of-text token"):
        Encoder(tiny.tokenizer("bert"), "generation", 64)
