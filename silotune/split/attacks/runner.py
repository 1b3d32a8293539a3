"""Running every attack on a transcript, and scoring what each recovers."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from silotune.eval.scorers import load_scorers
from silotune.schema.metrics import Scoring
from silotune.schema.split import SplitJob
from silotune.schema.split_run import ATTACK_NAMES, CHECK_NAMES, Attacks, LabelInference
from silotune.split.attacks import labels
from silotune.split.attacks.knowledge import Knowledge
from silotune.split.attacks.matching import GradientSearch, last_layers, match_activations
from silotune.split.attacks.plain_sip import PlainInverter
from silotune.split.attacks.sip import Inverter
from silotune.split.attacks.unmixing import (
    NOTHING,
    balancing,
    better,
    gradient_directions,
    key_attack,
    recover,
    span_attack,
    unmix,
    with_cut_copies,
)
from silotune.split.layers import Layers
from silotune.split.transcript import Seen, Truth


class _Scorecard:
    """The only place that reads the truth, apart from the checks `given_key` and `other_rows`."""

    def __init__(self, knowledge: Knowledge) -> None:
        self._knowledge = knowledge
        self._rouge = load_scorers(Scoring(metrics=["rouge_l"]), True, {}, torch.device("cpu"))["rouge_l"]
        self.rouge_l, self.tokens, self.unmixed = (defaultdict[str, list[float]](list) for _ in range(3))

    def texts(self, name: str, guesses: torch.Tensor, seen: Seen, truth: Truth) -> None:
        """The best guess counts: a server that has read every source of a mixture has read the private one."""
        private, guesses = truth.ids[truth.places], with_cut_copies(guesses, seen.gradients, self._knowledge.public)
        scores = self._rouge([self._text(guess) for guess in guesses], [self._text(private)] * len(guesses))
        if np.isfinite(scores[0]):
            self.rouge_l[name].append(max(scores))
        if name != "unrelated":
            self.tokens[name].append(float((guesses[:, truth.places] == private).float().mean(1).max()))

    def one_guess(self, name: str, texts: torch.Tensor, truth: Truth) -> None:
        """The server names one of these texts at random, so their mean counts. It is told where the row ends."""
        private = truth.ids[truth.places]
        guesses = [self._text(text[: truth.places[-1] + 1]) for text in texts]
        scores = self._rouge(guesses, [self._text(private)] * len(guesses))
        if np.isfinite(scores[0]):
            self.rouge_l[name].append(float(np.mean(scores)))
        self.tokens[name].append(float((texts[:, truth.places] == private).float().mean()))

    def states(self, name: str, guesses: torch.Tensor, truth: Truth) -> None:
        """Less what all texts share, which would make any two look alike."""
        centres = self._knowledge.centres[: len(truth.hidden)]
        cosine = torch.cosine_similarity(guesses - centres, truth.hidden - centres, dim=-1).mean(1).max()
        self.unmixed[name].append(float(cosine > 0.99))

    def _text(self, ids: torch.Tensor) -> str:
        return self._knowledge.tokenizer.decode(ids[ids != NOTHING].tolist(), skip_special_tokens=True)


def attack(job: SplitJob, rows: Sequence[tuple[Seen, Truth]], searches: int, say: Callable[[str], None]) -> Attacks:
    """The slow attacks run on `searches` rows, spread over the transcript."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        say("Mapping the vocabulary through the public first layers.")
        knowledge = Knowledge(job, max(seen.messages.shape[1] for seen, _ in rows))
        say("Training SIP on public text.")
        inverter = Inverter(knowledge, mixed=False)
        retrained = Inverter(knowledge, mixed=True) if job.defence.mixing != "off" else None
        card = _Scorecard(knowledge)
        say(f"Running SIP, the span attack and the key attack on {len(rows)} rows.")
        gradients = [seen.gradients for seen, _ in rows if seen.gradients is not None]
        directions = gradient_directions(gradients) if gradients else None
        _read(knowledge, inverter, retrained, directions, rows, card)
        chosen = np.unique(np.linspace(0, len(rows) - 1, min(searches, len(rows))).round().astype(int))
        last = last_layers(knowledge) if job.traits.generates and job.defence.trains_trunk and searches else None
        for done, at in enumerate(chosen, 1):
            say(f"Searching row {done} of {len(chosen)}.")
            for name, guesses in _search(knowledge, retrained or inverter, last, rows[at][0]).items():
                card.texts(name, guesses, *rows[at])
            if job.defence.messages > 1:
                for name, guesses in _under_another_b(knowledge, inverter, directions, rows[at][0]).items():
                    card.texts(name, guesses, *rows[at])
        say("Training a plain GRU on public text.")
        _read_plainly(PlainInverter(knowledge), rows, card)
    names = (*ATTACK_NAMES, *CHECK_NAMES)
    return Attacks(
        examples=len(rows),
        searched=len(chosen),
        rouge_l={name: float(np.mean(card.rouge_l[name])) if name in card.rouge_l else None for name in names},
        errors={name: float(np.std(v, ddof=1) / len(v) ** 0.5) for name, v in card.rouge_l.items() if len(v) > 1},
        tokens={name: float(np.mean(values)) for name, values in card.tokens.items()},
        unmixed={name: float(np.mean(values)) for name, values in card.unmixed.items()},
        labels=_labels(job, rows),
    )


@torch.no_grad()
def _read(
    knowledge: Knowledge,
    inverter: Inverter,
    retrained: Inverter | None,
    directions: torch.Tensor | None,
    rows: Sequence[tuple[Seen, Truth]],
    card: _Scorecard,
) -> None:
    for seen, truth in rows:
        messages = seen.messages
        card.texts("unrelated", knowledge.guard.passages(*messages.shape[:2]), seen, truth)
        card.texts("sip", inverter.read(messages), seen, truth)
        if retrained:
            card.texts("sip_mixed", retrained.read(messages), seen, truth)
        states = _unmixed(knowledge, inverter, directions, messages, seen.gradients)
        if len(messages) > 1:
            states["given_key"] = unmix(truth.key[None], messages)
        for name, guesses in _recovered(knowledge, inverter, states).items():
            card.texts(name, guesses, seen, truth)
            if len(messages) > 1:
                card.states(name, states[name], truth)
            if name == "key":
                card.one_guess("key_once", guesses[-1:], truth)


def _unmixed(
    knowledge: Knowledge,
    inverter: Inverter,
    directions: torch.Tensor | None,
    messages: torch.Tensor,
    gradients: torch.Tensor | None,
) -> dict[str, torch.Tensor]:
    states = {"span": span_attack(knowledge, inverter, messages)}
    if gradients is not None and directions is not None:
        states["key"] = key_attack(messages, gradients, directions)
    return states


def _recovered(knowledge: Knowledge, inverter: Inverter, states: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    texts = recover(knowledge, inverter, torch.cat(list(states.values()))).split([*map(len, states.values())])
    return {name: guesses.flatten(0, 1) for name, guesses in zip(states, texts, strict=True)}


@torch.no_grad()
def _under_another_b(
    knowledge: Knowledge, inverter: Inverter, directions: torch.Tensor | None, seen: Seen
) -> dict[str, torch.Tensor]:
    """Both attacks on the messages as they would be had B been multiplied by a random orthogonal matrix. Their weights
    then have any sum, of either sign. The attacks are not told the matrix."""

    def times(matrix: torch.Tensor, *tensors: torch.Tensor | None) -> list[Any]:
        return [None if each is None else torch.einsum("nm,mtd->ntd", matrix, each) for each in tensors]

    unknown = torch.nn.init.orthogonal_(torch.empty(len(seen.messages), len(seen.messages)))
    messages, gradients = times(unknown, seen.messages, seen.gradients)
    states = _unmixed(knowledge, inverter, directions, *times(balancing(knowledge, messages), messages, gradients))
    return {f"{name}_any_b": guesses for name, guesses in _recovered(knowledge, inverter, states).items()}


@torch.no_grad()
def _read_plainly(plain: PlainInverter, rows: Sequence[tuple[Seen, Truth]], card: _Scorecard) -> None:
    texts = [truth.ids[truth.places] for _, truth in rows]
    for at, (seen, truth) in enumerate(rows):
        card.one_guess("sip_plain", plain.read(seen.messages), truth)
        if others := texts[at + 1 :] + texts[:at]:
            stream = torch.cat(others)
            card.one_guess("other_rows", stream[torch.arange(len(truth.ids)) % len(stream)][None], truth)


def _search(knowledge: Knowledge, inverter: Inverter, last: Layers | None, seen: Seen) -> dict[str, torch.Tensor]:
    """A classifier's gradient holds no tokens, so there BiSR goes from SIP straight to the activations."""
    start, found = inverter.read(seen.messages), {}
    if last and seen.gradients is not None:
        searches = [GradientSearch(knowledge, last, *pair) for pair in zip(seen.replies, seen.gradients, strict=True)]
        found["tag"] = torch.stack([search.tag() for search in searches])
        found["lamp"] = torch.stack([search.lamp(text) for search, text in zip(searches, found["tag"], strict=True)])
        matched = torch.stack([search.tag(text) for search, text in zip(searches, start, strict=True)])
        with torch.no_grad():
            start = better(knowledge, seen.messages, start, matched.where(matched != NOTHING, start))
    return found | {"bisr": match_activations(knowledge, seen.messages, start)}


def _labels(job: SplitJob, rows: Sequence[tuple[Seen, Truth]]) -> LabelInference | None:
    pairs = [
        (seen.gradients, truth.label) for seen, truth in rows if seen.gradients is not None and truth.label is not None
    ]
    if not pairs:
        return None
    gradients, known = zip(*pairs, strict=True)
    return labels.score_groups(labels.cluster(gradients, len(job.labels)), known, len(job.labels))
