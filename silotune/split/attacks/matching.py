"""TAG, LAMP and BiSR, which search for the tokens that explain a gradient or a hidden state.

In generation the labels are the text, and the gradient at the trunk's output is linear in them. Each attack takes
one message at a time, as published.
"""

import random
from functools import cached_property

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy, linear

from silotune.split.attacks.knowledge import Knowledge
from silotune.split.attacks.unmixing import NOTHING, better
from silotune.split.layers import Layers

_SHORTLIST, _FREE_STEPS, _SOFT_STEPS, _EMBEDDING_STEPS = 16, 30, 20, 30
_ROUNDS, _PROPOSALS, _FLUENCY = 2, 12, 0.02


def last_layers(knowledge: Knowledge) -> Layers:
    """In fp32, which the search needs."""
    job = knowledge.job
    compute = job.compute.model_copy(update={"precision": "fp32", "device": "cpu"})
    return Layers(
        job.model, range(knowledge.depth - max(1, job.cut.back), knowledge.depth), compute, ends=True, vocabulary=True
    )


class GradientSearch:
    """The public last layers stand in for the client's, at the reply that the server gave to one message."""

    def __init__(self, knowledge: Knowledge, last: Layers, reply: torch.Tensor, gradient: torch.Tensor) -> None:
        self._knowledge, self._outputs = knowledge, last.output_weights[: knowledge.size]
        self._reply = reply[None].clone().requires_grad_()
        self._seen = gradient / gradient.square().mean().sqrt().clamp(min=1e-30)
        # The fused attention kernels have no second derivative.
        with sdpa_kernel(SDPBackend.MATH):
            self._features = last.finish(last.run(range(knowledge.trunk.stop, knowledge.depth), self._reply))[0]
        self._expected = linear(self._features.detach(), self._outputs).softmax(1) @ self._outputs

    def tag(self, start: torch.Tensor | None = None) -> torch.Tensor:
        """Optimise soft labels to match the gradient. `start` is a reading of the text to begin from."""
        shortlist, cosines, scales = self._shortlist
        logits = 20 * cosines
        if start is not None:
            shortlist = torch.column_stack([shortlist, start.roll(-1)])
            logits = torch.column_stack([logits, logits[:, 0] + 1])
        logits, gains = logits.clone().requires_grad_(), torch.ones_like(scales, requires_grad=True)
        adam, vectors = torch.optim.Adam([logits], lr=0.4), self._outputs[shortlist]
        adam.add_param_group({"params": [gains], "lr": 0.05})
        for _ in range(_SOFT_STEPS):
            labels = torch.einsum("tc,tcd->td", logits.softmax(1), vectors)
            distance = self._distance((scales * gains)[:, None] * (self._expected - labels))
            logits.grad, gains.grad = torch.autograd.grad(distance, [logits, gains], retain_graph=True)
            adam.step()
        return self._as_text(shortlist.take_along_dim(logits.argmax(1, keepdim=True), 1)[:, 0])

    def lamp(self, text: torch.Tensor) -> torch.Tensor:
        """Reorder TAG's tokens, or try their runners-up, where that helps the match and a language model likes it."""
        places, chooser = (text != NOTHING).nonzero()[:, 0].tolist(), random.Random(0)
        if len(places) < 3:
            return text
        for _ in range(_ROUNDS):
            proposals = [self._proposal(text, places, chooser) for _ in range(_PROPOSALS)]
            ranked = sorted(((self._misfit(each), each) for each in proposals), key=lambda pair: pair[0])
            misfits, texts = zip((self._misfit(text), text), *ranked[:3], strict=True)
            text = texts[
                int((torch.tensor(misfits) + _FLUENCY * self._surprise(torch.stack(texts)[:, places])).argmin())
            ]
        return text

    @cached_property
    def _shortlist(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Soft labels over a whole vocabulary converge slowly. So first solve for each position's error as a free
        vector, and keep the tokens that point that way: each with its cosine, and the best one's scale."""
        errors = torch.zeros_like(self._expected, requires_grad=True)
        # Positions and features pass a gradient on at very different gains, which the solver is spared.
        gain = torch.stack([self._gradient(torch.randn_like(errors)).detach() for _ in range(2)]).square().mean(0)
        step = (gain.mean() / (gain.mean(0, keepdim=True) * gain.mean(1, keepdim=True))).sqrt()
        step = step.clamp(max=3 * float(step.median()))
        solver = torch.optim.LBFGS([errors], max_iter=_FREE_STEPS, history_size=10)

        def misfit() -> torch.Tensor:
            loss = (self._gradient(errors * step) - self._seen).square().sum()
            (errors.grad,) = torch.autograd.grad(loss, errors, retain_graph=True)
            return loss

        solver.step(misfit)
        found, expected = (errors.detach() * step).nan_to_num(), self._expected
        squares = (
            expected.square().sum(1, keepdim=True) - 2 * expected @ self._outputs.T + self._outputs.square().sum(1)
        )
        lengths = squares.clamp(min=1e-4).sqrt()
        along = ((found * expected).sum(1, keepdim=True) - found @ self._outputs.T) / lengths
        # A key has entries of both signs, so a message's gradient may be the reverse of the text's.
        sign = 1 if along.amax(1).sum() >= -along.amin(1).sum() else -1
        best, shortlist = (sign * along).topk(min(_SHORTLIST, along.shape[1]))
        scales = sign * best[:, 0] / lengths.take_along_dim(shortlist[:, :1], 1)[:, 0]
        return shortlist, best / found.norm(dim=1, keepdim=True).clamp(min=1e-30), scales

    def _gradient(self, errors: torch.Tensor) -> torch.Tensor:
        options = {"retain_graph": True, "create_graph": errors.requires_grad}
        return torch.autograd.grad(self._features, self._reply, errors, **options)[0][0]

    def _distance(self, errors: torch.Tensor) -> torch.Tensor:
        difference = self._gradient(errors) - self._seen
        return 0.85 * difference.square().mean() + 0.15 * difference.abs().mean()

    def _as_text(self, labels: torch.Tensor) -> torch.Tensor:
        """A label is the next position's token. Prompts and secret tokens have no loss, and so next to no scale."""
        sizes = self._shortlist[2].abs()
        text = labels.where(sizes > 0.25 * sizes.quantile(0.9), NOTHING).roll(1)
        text[0] = NOTHING
        return text

    def _misfit(self, text: torch.Tensor) -> float:
        labels = text.roll(-1)
        scales = self._shortlist[2] * (labels != NOTHING)
        return float(self._distance(scales[:, None] * (self._expected - self._outputs[labels])))

    def _proposal(self, text: torch.Tensor, places: list[int], chooser: random.Random) -> torch.Tensor:
        start, stop = sorted(chooser.sample(range(len(places)), 2))
        changed, move, span = text.clone(), chooser.randrange(3), places[start : stop + 1]
        if move == 0:
            changed[[span[0], span[-1]]] = text[[span[-1], span[0]]]
        elif move == 1:
            changed[span] = text[span].roll(chooser.randrange(1, len(span)))
        else:
            changed[span[0]] = self._shortlist[0][span[0] - 1, chooser.randrange(3)]
        return changed

    @torch.no_grad()
    def _surprise(self, texts: torch.Tensor) -> torch.Tensor:
        layers = self._knowledge.layers
        features = layers.finish(layers.run(range(self._knowledge.depth), layers.embed(texts[:, :-1])))
        logits = linear(features, layers.output_weights).float().cpu()
        return (
            cross_entropy(logits.flatten(0, 1), texts[:, 1:].flatten(), reduction="none").view(len(texts), -1).mean(1)
        )


def match_activations(knowledge: Knowledge, messages: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
    """BiSR's last stage: move the embeddings of `start` until the first layers give the messages, by cosine."""
    layers = knowledge.layers
    table = layers.embeddings[: knowledge.size]
    vectors = table[start.to(layers.device)].float().requires_grad_()
    adam = torch.optim.Adam([vectors], lr=0.1 * float(vectors.detach().std()))
    for _ in range(_EMBEDDING_STEPS):
        hidden = layers.run(range(knowledge.job.cut.front), layers.placed(vectors)).float()
        (-torch.cosine_similarity(hidden, messages.to(hidden), dim=-1).sum()).backward()
        adam.step()
        adam.zero_grad()
    with torch.no_grad():
        nearest = (vectors.to(table.dtype) @ table.T / table.norm(dim=1).clamp(min=1e-6)).argmax(-1).cpu()
        return better(knowledge, messages, start, nearest)
