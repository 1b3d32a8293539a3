"""Reading entities from each format, tagging tokens, and scoring spans."""

import json
import random

import numpy as np
import pytest
from seqeval.metrics import classification_report

import silotune
from silotune.data.readers.table import read_table
from silotune.data.record import UNTAGGED, Record, Span
from silotune.data.records import to_records
from silotune.data.tokens import Encoder
from silotune.errors import InputError
from silotune.eval.scores import score
from silotune.schema.columns import Columns
from silotune.tasks import task_named
from tests import tiny

LABELS = ["Name", "Place"]
TASK = task_named("entities", LABELS)


def found(path, **keys):
    columns = Columns(**keys)
    records = to_records(read_table(str(path), columns), columns, "entities", LABELS, strict=True).records
    return [[(record.text[s.start : s.end], LABELS[s.label]) for s in record.spans] for record in records]


@pytest.mark.parametrize(
    "tags",
    ["B-Name I-Name B-Name O B-Place", "B-Name E-Name S-Name O S-Place", "I-Name I-Name B-Name O I-Place"],
)
@pytest.mark.parametrize(
    ("name", "line"), [("a.conll", "{} NN B-NP {}\n"), ("a.tsv", "{}\t{}\r\n"), ("a.txt", "{} {}\n")]
)
def test_conll_in_each_scheme_and_layout(tmp_path, tags, name, line):
    lines = map(line.format, ["Ana", "Ruiz", '"Bo', "of", "Lyon"], tags.split())
    (tmp_path / name).write_bytes(("".join(lines) + "\n" + line.format("Well", "O")).encode())
    assert found(tmp_path / name) == [[("Ana Ruiz", "Name"), ('"Bo', "Name"), ("Lyon", "Place")], []]


def test_docstart_is_the_unit_and_a_bad_tag_names_its_line(tmp_path):
    document = "-DOCSTART- -X- O\n\nAna B-Name\n\nrests O\n\n"
    (tmp_path / "a.conll").write_text(document * 30)
    silotune.init([tmp_path / "a.conll"], tmp_path / "job.toml")
    assert 'unit = "document"' in (tmp_path / "job.toml").read_text()
    job = 'model = "m"\ntask = "entities"\nlabels = ["Name"]\n[sites.a]\ntrain = "a.conll"\n'
    (tmp_path / "bare.toml").write_text(job)
    check = silotune.check_job(tmp_path / "bare.toml").files["sites.a"]
    assert (check.records, check.units.count) == (60, 30)
    (tmp_path / "a.conll").write_text(document + "Bo Name\n")
    with pytest.raises(InputError, match="line 7: 'Name' is no BIO"):
        found(tmp_path / "a.conll")


def test_init_takes_a_file_of_words_and_tags_for_sentences(tmp_path):
    (tmp_path / "train.tsv").write_text("Ana\tB-Name\nrests\tO\n.\tO\n\n" * 30)
    (tmp_path / "devel.tsv").write_text("Bo\tB-Name\nrests\tO\n\n")
    silotune.init([tmp_path / "train.tsv", tmp_path / "devel.tsv"], tmp_path / "job.toml")
    (check,) = silotune.check_job(tmp_path / "job.toml").files.values()
    assert (check.task, check.records, check.labels, check.test.records) == ("entities", 30, {"Name": 30}, 1)


@pytest.mark.parametrize("saved", ["{}", "\ufeff{}"])
@pytest.mark.parametrize("saved_newline", ["\n", "\r\n"])
@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\n"), ("", "\r\n")])
def test_brat_however_its_offsets_were_counted(tmp_path, saved, saved_newline, mark, newline):
    text = "  Note\n\nJosé saw Dr Ruiz in Lyon.\n"
    counted = mark + text.replace("\n", newline)
    at = {word: f"{counted.index(word)} {counted.index(word) + len(word)}" for word in ("José", "Ruiz", "Lyon")}
    lines = [
        f"T1\tPlace {at['Lyon']}\tLyon",
        f"T2\tName {at['José']};{at['Ruiz']}\tJosé Ruiz",
        "R1\tSaw Arg1:T1 Arg2:T2",
    ]
    (tmp_path / "a.txt").write_bytes(saved.format(text.replace("\n", saved_newline)).encode())
    (tmp_path / "a.ann").write_bytes(saved.format(saved_newline.join(lines)).encode())
    assert found(tmp_path) == [[("José", "Name"), ("Ruiz", "Name"), ("Lyon", "Place")]]


def test_brat_whose_text_has_changed_or_that_lacks_a_file(tmp_path):
    for name, text in {"a.txt": "Dear Ana", "a.ann": "T1\tName 0 3\tAna", "b.txt": "Bo"}.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=r"(?s)'a.txt'.*has 'Ana' where the text does not.*'b.txt'.*no .ann file"):
        found(tmp_path, file_format="brat")


def test_json_spans_count_the_cells_own_characters_and_the_longest_wins(tmp_path):
    spans = [[2, 6, "name"], {"start": 1, "end": 11, "label": "Name"}, [15, 19, "Place"], [12, 14, "Other"]]
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "  Jose\u0301 Paz in Lyon", "spans": spans}))
    assert found(tmp_path / "a.jsonl") == [[("Jose\u0301 Paz", "Name"), ("Lyon", "Place")]]


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([[0, 9, "Name"]], "not within the text"),
        ([[0, 3]], "lacks its start, end or label"),
        ([{"start": 0, "end": 2, "label": "Name", "text": "Ana"}], "covers 'An', and not its own 'Ana'"),
        ("Ana", "not valid JSON"),
    ],
)
def test_spans_that_cannot_be_right(tmp_path, spans, message):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "Ana", "spans": spans}))
    with pytest.raises(InputError, match=message):
        found(tmp_path / "a.jsonl")


def sure_of(tags):
    return 9.0 * np.eye(5)[tags]


def own_tags(example):
    return [tag for window in example.windows for tag in window.tags if tag != UNTAGGED]


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "llama"])
def test_the_true_tags_give_back_the_spans_over_any_number_of_windows(family):
    text = "Zoë  Quist,\nof Lyon has a cough. " * 20
    spans = [each for at in range(0, len(text), 33) for each in (Span(at, at + 10, 0), Span(at + 15, at + 19, 1))]
    (example,) = Encoder(tiny.tokenizer(family), "entities", 24).encode([Record(0, "a", text, spans=tuple(spans))])
    assert len(example.more) > 5
    assert max(len(window.ids) for window in example.windows) == 24
    said = TASK.predict(example, sure_of(own_tags(example)), {})
    assert [(each.start, each.end, LABELS.index(each.label)) for each in said.entities] == spans
    assert said.redacted == "[Name],\nof [Place] has a cough. " * 20


@pytest.mark.parametrize(
    ("second", "redacted"),
    [([0, 0.8, 0.2, 0, 0], "[Name]"), ([0, 0.99, 0.01, 0, 0], "[Name] [Name]"), ([0, 0, 0.4, 0.05, 0.55], "[Name]")],
)
def test_only_a_sure_beginning_parts_an_entity(second, redacted):
    (example,) = Encoder(tiny.tokenizer("bert"), "entities", 24).encode([Record(0, "a", "the man")])
    logits = np.log(np.array([[0.05, 0.3, 0.65, 0, 0], second]) + 1e-6)
    assert TASK.predict(example, logits, {}).redacted == redacted


def test_a_lower_threshold_finds_more():
    (example,) = Encoder(tiny.tokenizer("bert"), "entities", 24).encode([Record(0, "a", "the man")])
    logits = np.log([[0.96, 0.01, 0.01, 0.01, 0.01], [0.7, 0.2, 0.001, 0.098, 0.001]])
    said = [
        TASK.predict(example, logits, least).redacted for least in ({}, TASK.thresholds(0.31), TASK.thresholds(0.29))
    ]
    assert said == ["the man", "the man", "the [Name]"]


def test_scores_equal_seqevals():
    chance, encoder = random.Random(0), Encoder(tiny.tokenizer("bert"), "entities", 64)

    def sentence():
        tags = []
        for _ in range(12):
            tags.append(chance.choice([0, 0, 1, 3, *([tags[-1] + tags[-1] % 2] * 2 if tags and tags[-1] else [])]))
        return tags

    truths = [sentence() for _ in range(60)]
    saids = [[*truth[:6], 0, *chance.choice([sentence()[:5], [0] * 5])] for truth in truths]
    records = []
    for row, tags in enumerate(truths):
        starts = [at for at, tag in enumerate(tags) if tag % 2]
        ends = [next((end for end in range(at + 1, 12) if tags[end] != tags[at] + 1), 12) for at in starts]
        spans = tuple(Span(4 * at, 4 * end - 1, tags[at] // 2) for at, end in zip(starts, ends, strict=True))
        records.append(Record(row, str(row), " ".join(["the"] * 12), spans=spans))
    ours = score(TASK.measure(encoder.encode(records), [sure_of(tags) for tags in saids], {}), "a")
    named = ([[TASK.outputs[tag] for tag in tags] for tags in rows] for rows in (truths, saids))
    theirs = classification_report(*named, output_dict=True)
    assert 0.3 < ours.f1 < 0.9
    for name, figures in {"micro avg": ours, **ours.labels}.items():
        expected = [theirs[name][key] for key in ("precision", "recall", "f1-score")]
        assert [figures.precision, figures.recall, figures.f1] == pytest.approx(expected)


def test_offsets_that_counted_a_cells_line_endings_twice_are_refused(tmp_path):
    (tmp_path / "a.csv").write_bytes(b'text,spans\r\n"Seen.\r\nAna Ruiz rests","[[7, 15, ""Name""]]"\r\n')
    with pytest.raises(InputError, match="inside a word"):
        found(tmp_path / "a.csv")


def test_a_model_that_fails_redacts_nothing_in_silence():
    (example,) = Encoder(tiny.tokenizer("bert"), "entities", 24).encode([Record(0, "a", "the man")])
    with pytest.raises(silotune.RunError, match="row 1"):
        TASK.predict(example, np.full((2, 5), np.nan), {})
