"""Running trained weights on held-out examples. Generated text goes no further than this module."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from silotune.data.partition import spread_over_units
from silotune.data.record import Example, Record
from silotune.data.tokens import Encoder
from silotune.eval.scorers import Scorer
from silotune.schema.calibration import Calibration
from silotune.tasks import HeadTask, task_of
from silotune.tasks.measures import Measures, Tallies
from silotune.training.architecture import Weights
from silotune.training.calibration import calibrated
from silotune.training.inference import class_logits, generate, prompts_for, token_losses
from silotune.training.learner import Learner
from silotune.training.weights import digest_of


class AnswerCache:
    """The answers of the latest weights, by prompt. In memory only, with whoever holds the prompts."""

    def __init__(self) -> None:
        self._digest = ""
        self._answers: dict[tuple[int, ...], str] = {}

    def under(self, weights: Weights) -> dict[tuple[int, ...], str]:
        digest = digest_of(weights)
        if digest != self._digest:
            self._digest, self._answers = digest, {}
        return self._answers


class Evaluator:
    def __init__(
        self,
        learner: Learner,
        scorers: Mapping[str, Scorer],
        cache: AnswerCache | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        self.learner, self._scorers, self._cache, self._calibration = learner, scorers, cache, calibration
        self._scoring = learner.recipe.evaluation

    def measure(self, weights: Weights, examples: Sequence[Example], *, every_answer: bool = False) -> Measures:
        learner, records = self.learner, [example.record for example in examples]
        if isinstance(task := task_of(learner.recipe), HeadTask):
            logits = calibrated(class_logits(learner, weights, examples), self._calibration)
            return task.measure(examples, logits, self._calibration.thresholds if self._calibration else {})
        losses = [[row.sum(), len(row)] for row in token_losses(learner, weights, examples)]
        tallies = {"loss": np.array(losses, dtype=float).reshape(-1, 2)}
        if self._scorers:
            count = len(records) if every_answer else self._scoring.answers
            tallies |= self._answer_tallies(weights, records, spread_over_units(records, count))
        return Measures(records, tallies)

    def _answer_tallies(self, weights: Weights, records: Sequence[Record], chosen: list[int]) -> Tallies:
        questions = [_question(records[at]) for at in chosen]
        answers = self._answers(weights, [asked for asked, _ in questions])
        references = [reference for _, reference in questions]
        values = {
            metric: np.array(scorer(answers, references), dtype=float) for metric, scorer in self._scorers.items()
        }
        if "toxicity" in values:
            values["safe_rate"] = np.where(
                np.isnan(values["toxicity"]), np.nan, values["toxicity"] < self._scoring.safe_below
            )
        tallies = {metric: np.zeros((len(records), 2)) for metric in values}
        for metric, value in values.items():
            tallies[metric][chosen] = np.column_stack([np.nan_to_num(value), ~np.isnan(value)])
        return tallies

    def _answers(self, weights: Weights, records: Sequence[Record]) -> list[str]:
        learner, encoder, most = self.learner, self._encoder, self._scoring.max_new_tokens
        size = learner.architecture.config.get_text_config().vocab_size
        # A prompt may be cut later than its example was, and then hold a token that the model lacks.
        prompts = [
            replace(prompt, ids=tuple(token if token < size else 0 for token in prompt.ids))
            for prompt in prompts_for(learner, encoder, records, most)
        ]
        known = self._cache.under(weights) if self._cache else {}
        missing = {prompt.ids: prompt for prompt in prompts if prompt.ids not in known}
        found = generate(learner, weights, list(missing.values()), encoder.stop_ids, most)
        known |= {ids: text for ids, (text, _) in zip(missing, found, strict=True)}
        return [known[prompt.ids] for prompt in prompts]

    @cached_property
    def _encoder(self) -> Encoder:
        return self.learner.architecture.encoder(self.learner.recipe.training)


def _question(record: Record) -> tuple[Record, str]:
    """What to answer, and the reference. Plain text is continued from its middle."""
    if record.turns:
        last = max(at for at, turn in enumerate(record.turns) if turn.role == "assistant" and turn.content.strip())
        return replace(record, turns=record.turns[: last + 1]), record.turns[last].content
    middle = len(record.text) // 2
    cut = space if (space := record.text.rfind(" ", 0, middle + 1)) > 0 else middle
    return replace(record, text=record.text[:cut]), record.text[cut:].strip()
