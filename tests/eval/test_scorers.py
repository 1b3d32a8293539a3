"""Each scorer against the package that defines it."""

import math
import shutil

import bert_score
import pytest
import torch
import transformers
from detoxify import Detoxify
from rouge_score.rouge_scorer import RougeScorer

from silotune.errors import InputError
from silotune.eval.scorers import load_scorers
from silotune.schema.metrics import Scoring
from tests.eval.scorer_models import save_classifier, save_detoxify

ANSWERS = ["the patient has a mild cough", "Severe chest pain; call the doctor.", "no", "rest and fluids today"]
REFERENCES = ["a mild cough since today", "call a doctor for chest pain", "yes", "rest and fluids today"]
LONG = "severe chest pain and fever " * 2000


def scorer(metric, paths=None, **settings):
    return load_scorers(Scoring(metrics=[metric], **settings), True, paths or {}, torch.device("cpu"))[metric]


def test_rouge_l():
    expected = [
        RougeScorer(["rougeL"]).score(r, a)["rougeL"].fmeasure for a, r in zip(ANSWERS, REFERENCES, strict=True)
    ]
    assert scorer("rouge_l")(ANSWERS, REFERENCES) == expected
    empty, long, greek = scorer("rouge_l")(["", LONG, "πόνος"], ["chest pain", "chest pain", "πόνος"])
    assert (empty, long, math.isnan(greek)) == (0, pytest.approx(4 / 10002), True)


@pytest.mark.parametrize("family", ["roberta", "bert", "distilbert"])
def test_bertscore(model_of, monkeypatch, tmp_path, family):
    # The package looks for model families in the whole path, so it gets a short one.
    shutil.copytree(model_of(family), tmp_path / "encoder")
    monkeypatch.chdir(tmp_path)
    if family == "roberta":
        # The package asks for this space in each call, which only transformers 4 honours.
        transformers.AutoTokenizer.from_pretrained("encoder", add_prefix_space=True).save_pretrained("encoder")
        words = transformers.AutoTokenizer.from_pretrained("encoder")
        assert words.tokenize("the rash") == ["Ġthe", "Ġrash"]
    expected = bert_score.score(ANSWERS, REFERENCES, model_type="encoder", num_layers=2, device="cpu")[2].tolist()
    ours = scorer("bertscore", bertscore_model=model_of(family), bertscore_layer=2)
    assert ours(["", *ANSWERS, " "], ["a", *REFERENCES, "a"]) == pytest.approx([0, *expected, 0], abs=1e-5)
    assert expected[3] == pytest.approx(1) != expected[0]
    assert ours([], []) == []


def test_bertscore_takes_a_long_text_where_the_tokenizer_states_no_limit(model_of, tmp_path):
    folder = shutil.copytree(model_of("roberta"), tmp_path / "encoder")
    transformers.AutoTokenizer.from_pretrained(folder, model_max_length=10**30).save_pretrained(folder)
    (value,) = scorer("bertscore", bertscore_model=str(folder), bertscore_layer=1)([LONG], ["chest pain"])
    assert 0 < value < 1


def test_the_label_that_an_answer_states():
    cases = [("Yes, there is no doubt.", "yes"), ("I know nothing", "No."), ("NO RISK", "no"), ("no risk", "No risk")]
    found = scorer("label_accuracy", answer_labels=["yes", "no", "no risk"])(
        *zip(*cases, ("yes", "maybe"), strict=True)
    )
    assert (found[:4], math.isnan(found[4])) == ([1, 0, 0, 1], True)


def test_detoxify_through_the_real_package(model_of, tmp_path):
    checkpoint = save_detoxify(tmp_path / "small.ckpt", model_of("bert"))
    expected = Detoxify(checkpoint=checkpoint).predict(ANSWERS)["toxicity"]
    ours = scorer("toxicity", {"detoxify": checkpoint})
    assert ours(ANSWERS, REFERENCES) == pytest.approx(expected, abs=1e-5)
    assert ours(ANSWERS[:1], REFERENCES[:1]) == pytest.approx(expected[:1], abs=1e-5)
    empty, long = ours(["", LONG], ["a", "a"])
    assert 0 == empty < long < 1


def test_a_job_cannot_name_a_checkpoint_to_unpickle(model_of, tmp_path, monkeypatch):
    checkpoint, opened = save_detoxify(tmp_path / "small.ckpt", model_of("bert")), []
    monkeypatch.setattr(torch, "load", lambda *given, **options: opened.append(given))
    for name in (checkpoint, f"detoxify:{checkpoint}"):
        with pytest.raises(InputError):
            scorer("toxicity", toxicity_model=name)
    assert not opened


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_a_classifier_equals_its_pipeline(model_of, tmp_path, problem):
    folder = save_classifier(tmp_path, model_of("bert"), ["fine", "Toxic", "rude"], problem_type=problem)
    found = transformers.pipeline("text-classification", folder, top_k=None, device="cpu")(ANSWERS)
    expected = [next(each["score"] for each in row if each["label"] == "Toxic") for row in found]
    assert scorer("toxicity", toxicity_model=folder)(ANSWERS, REFERENCES) == pytest.approx(expected, abs=1e-5)


def test_an_entailment_model_equals_the_zero_shot_pipeline_and_reads_a_long_text_to_its_end(model_of, tmp_path):
    folder = save_classifier(tmp_path, model_of("bert"), ["contradiction", "neutral", "entailment"])
    pipeline = transformers.pipeline("zero-shot-classification", folder, device="cpu")
    found = pipeline(ANSWERS, ["toxic"], hypothesis_template="This text is {}.", multi_label=True)
    ours = scorer("toxicity", toxicity_model=folder)
    assert ours(ANSWERS, REFERENCES) == pytest.approx([row["scores"][0] for row in found], abs=1e-5)
    alone = dict(zip(("mild ", "blood "), ours(["mild " * 600, "blood " * 600], "aa"), strict=True))
    lower, higher = sorted(alone, key=alone.get)
    assert ours([lower * 600 + higher * 600], "a")[0] > alone[lower] + 1e-4


@pytest.mark.parametrize(
    ("metric", "settings", "message"),
    [
        ("bertscore", {"bertscore_model": "bert"}, "lists no layer"),
        ("bertscore", {"bertscore_model": "bert", "bertscore_layer": 9}, "has 3 layers"),
        ("bertscore", {"bertscore_model": "llama", "bertscore_layer": 1}, "is no encoder"),
        ("toxicity", {"toxicity_model": "bert"}, "lacks weights"),
        ("toxicity", {"toxicity_model": "detoxify"}, "Cannot load Detoxify"),
        ("toxicity", {"toxicity_model": "detoxify:large"}, "no variant"),
        ("toxicity", {"toxicity_model": "sentiment"}, "has no class 'toxic'"),
    ],
)
def test_a_scorer_that_cannot_work_is_an_error(model_of, tmp_path, metric, settings, message):
    paths = {"bert": model_of("bert"), "llama": model_of("llama"), "detoxify": str(tmp_path / "absent.ckpt")}
    paths["sentiment"] = save_classifier(tmp_path, model_of("bert"), ["good", "bad"])
    with pytest.raises(InputError, match=message):
        scorer(metric, paths, **settings)
