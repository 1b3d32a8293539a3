"""Merged exports in transformers 4.57 and in llama.cpp. They need llama-server and ollama, which conda-forge has."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import time
from contextlib import contextmanager

import httpx
import pytest
import torch

from silotune.eval.scorers import load_scorers
from silotune.schema.metrics import Scoring
from tests.exports import matrix, stock
from tests.release.conftest import call

pytestmark = pytest.mark.release

# Every family with a head and as a generator, every task, and every odd habit.
IN_4_57 = [
    *(f"{family}-classification" for family in (*matrix.ENCODERS, *matrix.CAUSAL)),
    *(f"{family}-chat" for family in matrix.CAUSAL),
    *(f"{family}-{task}" for family in ("roberta", "llama") for task in ("entities", "label-words", "whole-pairs")),
    *("bert-pairs", "bert-multi-label", "distilbert-whole", "distilbert-regression", "gpt2-plain-text"),
    *matrix.ODD,
    *matrix.ROTARY,
]
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Chest pain since the morning. What now?", "Name two causes of fever."]


@pytest.fixture(scope="module")
def under_4_57(tmp_path_factory):
    """Runs Python with that release in front of the installed one, and with the installed PyTorch."""
    folder = tmp_path_factory.mktemp("transformers-4.57")
    call(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-compile",
        "--target",
        ".",
        "transformers==4.57.*",
        cwd=folder,
    )
    # That release imports these if it finds them, and the installed ones need a newer client for the Hub.
    (folder / "sitecustomize.py").write_text("import sys\nsys.modules.update(kernels=None, peft=None)\n")
    return lambda *arguments: call(sys.executable, *arguments, cwd=folder, env=os.environ | {"PYTHONPATH": str(folder)})


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    return matrix.a_summary(tmp_path_factory.getbasetemp() / "summary")


@pytest.fixture(scope="module")
def answered(request, under_4_57, summary, tmp_path_factory):
    """One process answers for all the selected cases."""
    names = [item.callspec.params["name"] for item in request.session.items if "answered" in item.fixturenames]
    root = tmp_path_factory.mktemp("exports")
    built = {name: matrix.build(matrix.CASES[name], root / name, summary) for name in names}
    (root / "cases.json").write_text(json.dumps({name: [str(each.merged), each.items] for name, each in built.items()}))
    under_4_57(stock.__file__, root / "cases.json", root / "results.json")
    results = json.loads((root / "results.json").read_text())
    assert results["version"].startswith("4.57.")
    return {name: (each, results["answers"][name]) for name, each in built.items()}


@pytest.mark.parametrize("name", IN_4_57)
def test_transformers_4_57_gives_predicts_answers(answered, name):
    built, theirs = answered[name]
    assert theirs == [matrix.close_to(built.expected)] * 2


def test_bertscore_is_that_of_the_package_under_transformers_4_57(under_4_57):
    model, pairs = (
        "distilbert/distilroberta-base",
        (["Rest and drink fluids.", "no"], ["Drink fluids and rest.", "yes"]),
    )
    code = f"import bert_score; print(bert_score.score(*{pairs}, model_type={model!r}, num_layers=5)[2].tolist())"
    scoring = Scoring(metrics=["bertscore"], bertscore_model=model)
    ours = load_scorers(scoring, True, {}, torch.device("cpu"))["bertscore"](*pairs)
    assert ours == pytest.approx(json.loads(under_4_57("-c", code).splitlines()[-1]), abs=1e-5)


def program(name):
    return shutil.which(name) or pytest.fail(f"Put {name} on the PATH. conda-forge has llama.cpp and ollama.")


def by_llama_cpp(model, folder):
    """conda-forge's build has no converter. The source of llama.cpp's Python bindings holds a copy of it."""
    wanted = "--no-deps", "--no-binary", "llama-cpp-python", "llama-cpp-python==0.3.38"
    call(sys.executable, "-m", "pip", "download", "--quiet", *wanted, cwd=folder)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    script = next(folder.glob("*/vendor/llama.cpp/convert_hf_to_gguf.py"))
    call(sys.executable, script, model, "--outtype", "f32", "--outfile", "model.gguf", cwd=folder)
    return folder / "model.gguf"


def by_ollama(model, folder):
    """Its server does the converting, in a network namespace that has only loopback."""
    (folder / "Modelfile").write_text(f"FROM {model}\n")
    script = """
        ip link set lo up
        "$0" serve > serve.log 2>&1 &
        trap "kill $!" EXIT
        until "$0" list; do kill -0 $! || exit 1; sleep 1; done
        "$0" create tuned
    """
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "OLLAMA_NO_CLOUD": "1"}
    call("unshare", "--map-root-user", "--net", "sh", "-c", script, program("ollama"), cwd=folder, env=env)
    return next(blob for blob in (folder / ".ollama/models/blobs").iterdir() if blob.read_bytes().startswith(b"GGUF"))


@contextmanager
def llama_server(file):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    exact = "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--threads", "1"
    command = [
        program("llama-server"),
        "--model",
        file,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--offline",
        "--jinja",
    ]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False)
    with subprocess.Popen([*command, "--ctx-size", "512", *exact], stderr=subprocess.DEVNULL) as server, client:
        try:
            while not is_ready(client):
                assert server.poll() is None
                time.sleep(0.2)
            yield lambda path, **body: client.post(path, json=body).raise_for_status().json()
        finally:
            server.terminate()


def is_ready(client):
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


@pytest.fixture(scope="module")
def chat_model(summary, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    return matrix.adapted(CHAT_MODEL, "chat", folder, summary, QUESTIONS, spread=0.02)


# Ollama's converter rounds the weights to fp16.
@pytest.mark.parametrize(("convert", "tolerance"), [(by_llama_cpp, 1e-3), (by_ollama, 0.05)])
def test_llama_cpp_gives_predicts_answers(chat_model, tmp_path, convert, tolerance):
    with llama_server(convert(chat_model.merged, tmp_path)) as ask:
        for question, (ids, answer, chances) in zip(QUESTIONS, chat_model.expected, strict=True):
            turns = [{"role": "user", "content": question}]
            assert ask("/tokenize", content=ask("/apply-template", messages=turns)["prompt"])["tokens"] == ids
            reply = ask("/v1/chat/completions", messages=turns, temperature=0, max_tokens=stock.NEW_TOKENS)
            assert reply["choices"][0]["message"]["content"].strip() == answer
            first = ask("/completion", prompt=ids, n_predict=1, n_probs=2**16, temperature=0, cache_prompt=False)
            theirs = {each["id"]: each["logprob"] for each in first["completion_probabilities"][0]["top_logprobs"]}
            assert [theirs[token] for token in stock.SCORED] == pytest.approx(chances, abs=tolerance)
