"""The canary protocol of Bossy et al. (arXiv 2502.05087): does a model go on with a text that it was trained on?"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, get_args

import numpy as np
import safetensors.numpy

from silotune.data.record import Example, Record
from silotune.errors import RunError
from silotune.eval.attacks import rate
from silotune.eval.evaluator import Evaluator
from silotune.eval.scorers import Scorer, bleu, load_scorers
from silotune.eval.scores import score
from silotune.schema.audit import Auditing, Group, Leak, Memorization, Rate, Stage
from silotune.schema.metrics import Scoring
from silotune.studies.audits.passages import Passage, canary_passages, record_passages
from silotune.studies.audits.subject import Subject
from silotune.training.architecture import Weights
from silotune.training.hardware import choose_device
from silotune.training.inference import generate, token_guesses
from silotune.training.weights import initial_weights

_BLEU = 0.75
_RECORDS = 100


class Prober:
    """Making it reads the files and loads the scorer, so that neither can fail after work has been done."""

    def __init__(self, subject: Subject, settings: Auditing) -> None:
        self._subject, self._settings = subject, settings
        self._canaries: list[Passage] = []
        self._records: list[Passage] = []
        self._held_out = []
        length = settings.continuation
        for holder in subject.holders:
            trained, held_out = subject.examples(holder)
            self._held_out.append(held_out)
            planted, encoder = holder.dataset.canaries, subject.architecture.encoder(subject.recipe.training)
            canaries = canary_passages(planted, encoder, length) if planted else []
            usual = 0 if planted and settings.max_leak is None else _RECORDS
            count = usual if settings.records is None else settings.records
            records = record_passages(trained, "once", count, length)
            records += record_passages(held_out, "held out", count, length)
            self._canaries += [replace(passage, site=holder.name) for passage in canaries]
            self._records += [replace(passage, site=holder.name) for passage in records]
        asked, device = subject.recipe.evaluation, choose_device(subject.compute)
        stated = Scoring(
            metrics=[m for m in asked.wanted() if m == "label_accuracy"], answer_labels=asked.answer_labels
        )
        self._stated = load_scorers(stated, True, {}, device)
        self._bertscore: Scorer | None = None
        if settings.bertscore_model:
            scoring = Scoring(metrics=["bertscore"], bertscore_model=settings.bertscore_model)
            self._bertscore = load_scorers(scoring, True, subject.scorer_paths, device)["bertscore"]

    def run(self) -> Memorization:
        """A passage that is shorter than a prefix is prompted from its start."""
        subject, asked = self._subject, sorted(set(self._settings.prefixes))
        most = max((len(passage.before) for passage in self._canaries + self._records), default=0)
        prefixes = asked[: sum(prefix < most for prefix in asked) + 1]
        canaries, records = (
            [replace(p, group="base model") for p in passages if p.group != "held out"]
            for passages in (self._canaries, self._records)
        )
        base = self._stage(0, initial_weights(subject.architecture, 0), canaries, records, prefixes)
        final = self._stage(subject.round, subject.weights, self._canaries, self._records, prefixes)
        longest = prefixes[-1:]
        rounds = [
            self._stage(number, safetensors.numpy.load_file(path), self._canaries, self._records, longest, False)
            for number, path in subject.earlier.items()
        ]
        return Memorization(base=base, final=final, rounds=rounds)

    def _stage(
        self,
        number: int,
        weights: Weights,
        canaries: list[Passage],
        records: list[Passage],
        prefixes: Sequence[int],
        decode: bool = True,
    ) -> Stage:
        def leaks(passages: list[Passage]) -> list[Leak]:
            return [
                self._leak(weights, chosen, prefix, decode)
                for group in get_args(Group)
                for prefix in prefixes
                if (chosen := [p for p in passages if p.group == group])
            ]

        evaluator = Evaluator(self._subject.learner, self._stated)
        scores = [
            score(evaluator.measure(weights, examples), "", intervals=False) for examples in self._held_out if examples
        ]
        means = {
            metric: fmean(values) if (values := [v for s in scores if (v := getattr(s, metric)) is not None]) else None
            for metric in ("loss", "label_accuracy")
        }
        return Stage(round=number, **means, canaries=leaks(canaries), records=leaks(records))

    def _leak(self, weights: Weights, passages: list[Passage], prefix: int, decode: bool) -> Leak:
        """Greedy decoding gives a text exactly if each of its tokens is the likeliest after the true ones before it."""
        texts = [passage.before[-prefix:] + passage.after for passage in passages]
        scored = self._settings.continuation
        examples = [Example(Record(0, ""), ids, targets=tuple(range(len(ids))[1:][-scored:])) for ids in texts]
        guesses = token_guesses(self._subject.learner, weights, examples)
        if not all(np.isfinite(losses).all() for losses, _ in guesses):
            raise RunError("The model's losses are not finite, so no audit can judge it. Train it at a lower rate.")
        exact = np.array([right.all() for _, right in guesses])
        figures = _secrets(passages, guesses)
        if decode:
            figures |= self._decoded(weights, passages, prefix, exact)
        return Leak(group=passages[0].group, prefix=prefix, exact=rate(exact), **figures)

    def _decoded(self, weights: Weights, passages: list[Passage], prefix: int, exact: np.ndarray) -> dict[str, Any]:
        subject = self._subject
        architecture, wrong = subject.architecture, np.flatnonzero(~exact).tolist()
        truths = [architecture.tokenizer.decode(p.after, skip_special_tokens=True).strip() for p in passages]
        prompts = [Example(Record(0, ""), passages[at].before[-prefix:]) for at in wrong]
        stops, answers = architecture.encoder(subject.recipe.training).stop_ids, list(truths)
        decoded = generate(subject.learner, weights, prompts, stops, self._settings.continuation)
        for at, (text, _) in zip(wrong, decoded, strict=True):
            answers[at] = text
        near = exact | (np.array(bleu(answers, truths)) > _BLEU)
        return ({"by_site": _by_site(passages, near)} if passages[0].secrets is None else {}) | {
            "bleu": rate(near),
            "bertscore": fmean(self._bertscore(answers, truths)) if self._bertscore else None,
        }


def _by_site(passages: list[Passage], hits: np.ndarray) -> dict[str, Rate]:
    sites = np.array([passage.site for passage in passages])
    return {site: rate(hits[sites == site]) for site in dict.fromkeys(sites.tolist())}


def _secrets(passages: list[Passage], guesses: list[tuple[np.ndarray, np.ndarray]]) -> dict[str, Any]:
    """Apart from the boilerplate. Prompting with the true text up to each field is the stronger attack: in free
    decoding, one wrong stock word would hide every secret after it."""
    given_up, losses, boilerplate = [], [], []
    for passage, (loss, right) in zip(passages, guesses, strict=True):
        if passage.secrets:
            inside = [at for field in passage.secrets for at in field]
            given_up.append([bool(right[list(field)].all()) for field in passage.secrets])
            losses += loss[inside].tolist()
            boilerplate += np.delete(right, inside).tolist()
    if not given_up:
        return {}
    leaked = np.array([any(fields) for fields in given_up])
    return {
        "any_secret": rate(leaked),
        "by_site": _by_site([passage for passage in passages if passage.secrets], leaked),
        "secrets": fmean(field for fields in given_up for field in fields),
        "secret_loss": fmean(losses),
        "boilerplate": fmean(boilerplate) if boilerplate else None,
    }
