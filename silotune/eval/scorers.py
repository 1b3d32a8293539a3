"""The models and packages that score a generated answer. Each loads once, and holds no text afterwards.

A scorer takes answers and references, and gives a value for each: NaN where the pair does not define one.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModel, GPT2Tokenizer, RobertaTokenizer

from silotune.errors import InputError
from silotune.eval.toxicity import load_toxicity
from silotune.io.extras import require_extra
from silotune.schema.metrics import Scoring
from silotune.training import hub

Scorer = Callable[[Sequence[str], Sequence[str]], Sequence[float]]

_PAIRS_AT_ONCE = 128


def load_scorers(scoring: Scoring, final: bool, paths: Mapping[str, str], device: torch.device) -> dict[str, Scorer]:
    """`paths` come from the owner of this machine, and say where a scorer that the job names lies."""
    wanted, scorers = scoring.wanted(final), dict[str, Scorer]()
    if "rouge_l" in wanted:
        scorers["rouge_l"] = _rouge_l()
    if "bertscore" in wanted:
        name = scoring.bertscore_model
        scorers["bertscore"] = _bertscore(name, paths.get(name, name), scoring.bertscore_layer, device)
    if "label_accuracy" in wanted:
        scorers["label_accuracy"] = _label_accuracy(scoring.answer_labels)
    if "toxicity" in wanted:
        name = scoring.toxicity_model
        if name.partition(":")[0] == "detoxify":
            require_extra("detoxify", "scorers", "Scoring toxicity with Detoxify")
        toxicity = load_toxicity(name, paths.get(name), scoring.toxicity_label, device)
        scorers["toxicity"] = lambda answers, _: toxicity(answers)
    return scorers


def bleu(answers: Sequence[str], references: Sequence[str]) -> list[float]:
    """Sentence BLEU over words that spaces part, up to four in a row."""
    from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

    smoothing = SmoothingFunction().method1
    return [
        float(sentence_bleu([reference.split()], answer.split(), smoothing_function=smoothing))
        for answer, reference in zip(answers, references, strict=True)
    ]


def _label_accuracy(labels: Sequence[str]) -> Scorer:
    # Of "no" and "no risk" at one place, the longer is meant.
    words = sorted((re.escape(label.strip().casefold()) for label in labels), key=len, reverse=True)
    pattern = re.compile(rf"(?<!\w)(?:{'|'.join(words)})(?!\w)")

    def stated(text: str) -> str | None:
        return match[0] if (match := pattern.search(text.casefold())) else None

    return lambda answers, references: [
        math.nan if (truth := stated(reference)) is None else float(stated(answer) == truth)
        for answer, reference in zip(answers, references, strict=True)
    ]


def _rouge_l() -> Scorer:
    from rouge_score import rouge_scorer, tokenizers

    words = tokenizers.DefaultTokenizer(use_stemmer=False)
    rouge = rouge_scorer.RougeScorer(["rougeL"], tokenizer=words)
    # The package sees only a-z and digits. In another script even a perfect answer would score zero.
    return lambda answers, references: [
        rouge.score(reference, answer)["rougeL"].fmeasure if words.tokenize(reference) else math.nan
        for answer, reference in zip(answers, references, strict=True)
    ]


@lru_cache(maxsize=1)
def _bertscore(name: str, source: str, layer: int | None, device: torch.device) -> Scorer:
    """The package does the scoring. Its own loader would fetch other repositories, and run a shell for some names."""
    require_extra("bert_score", "scorers", "BERTScore")
    from bert_score.utils import bert_cos_score_idf, model2layers

    layer = layer or model2layers.get(name) or model2layers.get(Path(name).name)
    if layer is None:
        raise InputError(f"bert-score lists no layer for '{name}'. Set `evaluation.bertscore_layer`.")
    model, tokenizer = _lower_layers(source, layer)
    model.to(device)
    weights = defaultdict(lambda: 1.0, {tokenizer.cls_token_id: 0.0, tokenizer.sep_token_id: 0.0})

    def bertscore(answers: Sequence[str], references: Sequence[str]) -> list[float]:
        # The package means an empty text to score zero, but fails on one.
        values = [0.0] * len(answers)
        filled = [at for at in range(len(answers)) if answers[at].strip() and references[at].strip()]
        for start in range(0, len(filled), _PAIRS_AT_ONCE):
            part = filled[start : start + _PAIRS_AT_ONCE]
            pairs = [references[at] for at in part], [answers[at] for at in part]
            found = bert_cos_score_idf(model, *pairs, tokenizer, weights, batch_size=16, device=device)
            for at, f1 in zip(part, found[:, 2].tolist(), strict=True):
                values[at] = f1
        return values

    return bertscore


def _lower_layers(source: str, layers: int) -> tuple[Any, Any]:
    with hub.loading(source, "the BERTScore encoder"):
        config = hub.read_config(source)
        if config.is_encoder_decoder or type(config) not in MODEL_FOR_MASKED_LM_MAPPING:
            raise InputError(f"'{source}' is no encoder. Set `evaluation.bertscore_model` to one, such as RoBERTa.")
        if layers > config.num_hidden_layers:
            raise InputError(f"'{source}' has {config.num_hidden_layers} layers. Lower `evaluation.bertscore_layer`.")
        config.num_hidden_layers = layers
        model = hub.load_whole(AutoModel, source, config, optional="pooler.")
        tokenizer = hub.read_tokenizer(source)
        # For these the package asks for a space before each text, in an argument that transformers 5 ignores.
        if isinstance(tokenizer, RobertaTokenizer | GPT2Tokenizer):
            tokenizer = hub.read_tokenizer(source, add_prefix_space=True)
    tokenizer.model_max_length = hub.longest_input(model, tokenizer)
    return model, tokenizer
