import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import silotune
from tests import jobs, tiny

LONG = " ".join(tiny.WORDS * 2)
THREE = {"labels": ["routine", "urgent", "other"]}
GENERATION = {
    "task": "generation",
    "labels": None,
    "data": {"text": None, "label": None, "prompt": "{note}", "response": "{triage}"},
}
PAIRS = {"data": {"text_pair": "{patient}"}}
CASES = [(family, THREE) for family in ("bert", "roberta", "distilbert", "llama", "gpt2", "deberta-v2")] + [
    ("bert", {"training": {"mode": "head", "keep": "end"}}),
    ("bert", {"training": {"pooling": "native"}, "lora": {"layers": 1, "target_modules": ["query", "value"]}} | PAIRS),
    ("qwen2", PAIRS),
    ("roberta", {"task": "multi-label", "labels": ["urgent", "fever"]}),
    ("llama", GENERATION),
    ("mistral", GENERATION),
    ("gpt2", GENERATION),
]


def test_stock_peft_in_another_process_gives_the_same_predictions(tmp_path, model_of):
    cases, expected = [], []
    for number, (family, changes) in enumerate(CASES):
        (folder := tmp_path / str(number)).mkdir()
        changes = jobs.merged({"rounds": 1, "training": {"max_length": 48, "learning_rate": 0.03}}, changes) | changes
        changes["training"] = {"max_length": 48, "learning_rate": 0.03} | changes["training"]
        run = silotune.run(jobs.write_job(folder, model_of(family), ["north"], **changes), out=folder / "run")
        text = "severe cough" if changes.get("task") == "generation" else LONG
        item = (text, "mild rash") if "text_pair" in changes.get("data", {}) else text
        (ours,) = silotune.predict(run.folder, [item], max_new_tokens=12)
        texts = {"your text": text, "your prompt": text, "first text": text, "second text": "mild rash"}
        for exported in (
            silotune.export(run.folder, folder / "a"),
            silotune.export(run.adapter, folder / "m", merged=True),
        ):
            cases.append({"folder": str(exported), "texts": texts})
            expected.append(ours)
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    script = Path(__file__).with_name("stock_peft.py")
    subprocess.run([sys.executable, "-I", script, tmp_path / "cases.json", tmp_path / "results.json"], check=True)
    for case, ours, theirs in zip(cases, expected, json.loads((tmp_path / "results.json").read_text()), strict=True):
        if ours.text is None:
            assert theirs == pytest.approx(list(ours.probabilities.values()), abs=2e-4), case["folder"]
            assert max(theirs) - min(theirs) > 1e-3
        else:
            assert theirs.strip() == ours.text, case["folder"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_of):
    folder = tmp_path_factory.mktemp("trained")
    return silotune.run(jobs.write_job(folder, model_of("bert"), rounds=1), out=folder / "run").adapter


HEAD, POOLER = "base_model.model.classifier.weight", "base_model.model.bert.pooler.dense.bias"


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors: tensors.pop(HEAD), "classifier.weight is missing"),
        (lambda tensors: tensors.update(stray=torch.zeros(1)), "does not belong"),
        (lambda tensors: tensors.update({HEAD: torch.zeros(5, 32)}), "has shape"),
        (lambda tensors: tensors[POOLER].add_(1), "was trained"),
    ],
)
def test_an_adapter_whose_keys_do_not_match_is_refused(trained, tmp_path, edit, cause):
    path = shutil.copytree(trained, tmp_path / "adapter") / "adapter_model.safetensors"
    path.with_name("SHA256SUMS").unlink()
    tensors = {name: value.clone() for name, value in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path)
    with pytest.raises(silotune.InputError, match=cause):
        silotune.predict(path.parent, ["mild"])


def test_export_overwrites_nothing(trained, tmp_path):
    (tmp_path / "mine.txt").write_text("keep")
    with pytest.raises(silotune.InputError, match="not an empty folder"):
        silotune.export(trained, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]
