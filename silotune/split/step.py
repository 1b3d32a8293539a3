"""One training step, with the client working on one micro-batch while the server has another."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import torch

from silotune.data.record import Example
from silotune.split import trunk_pb2 as pb
from silotune.split.client import Client, Outbound


@dataclass(frozen=True)
class Exchange:
    """A micro-batch once its gradient has left, for whoever keeps a transcript."""

    examples: Sequence[Example]
    sent: Outbound
    replies: torch.Tensor
    gradients: torch.Tensor | None


def micro_batches(examples: Sequence[Example], size: int) -> list[list[Example]]:
    ordered = sorted(examples, key=lambda example: -len(example.ids))
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def accumulate(
    client: Client, step: int, batches: Sequence[Sequence[Example]], watch: Callable[[Exchange], None] | None = None
) -> float:
    """Leave the gradient of the mean loss on both sides' tensors, and return that loss."""
    link, guard, trains = client.link, client.guard, client.defence.trains_trunk
    count = sum(len(example.targets) or 1 for batch in batches for example in batch)
    outward: deque[tuple[int, Outbound, Future[torch.Tensor]]] = deque()
    homeward: deque[tuple[Outbound, torch.Tensor | None, Future[torch.Tensor]]] = deque()
    total = 0.0

    def start(call: Callable[[], torch.Tensor]) -> Future[torch.Tensor]:
        future = calls.submit(call)
        if not client.job.server.overlap:
            wait([future])
        return future

    def send(number: int) -> None:
        sent = client.send(guard.lay_out([example.ids for example in batches[number]]))
        purpose = pb.TRAIN if trains else pb.INFER
        call = start(lambda: client.exchange(sent.messages, purpose, step=step, micro_batch=number))
        outward.append((number, sent, call))

    def turn_round() -> float:
        number, sent, call = outward.popleft()
        replies, flows = call.result(), client.defence.send_gradients
        decoded = client.decode(sent.mixture, replies).requires_grad_(flows)
        clean = sent.clean.detach().requires_grad_(flows)
        hidden = client.corrected(decoded, clean)
        loss = client.losses(client.logits(client.back(hidden), sent.layout, batches[number]), batches[number]).sum()
        (loss / count).backward()
        gradients = None
        if decoded.grad is not None:
            with torch.no_grad():
                # The guard sees each row's own gradient, so that its settings mean the same at any batch size.
                correction = _norms(hidden - decoded) / _norms(decoded)
                gradients = leaving = client.for_wire(
                    guard.gradients(decoded.grad * count, sent.mixture, correction) / count
                )
            call = start(lambda: link.backward(leaving, step, number) if link else leaving)
            homeward.append((sent, clean.grad, call))
        if watch:
            watch(Exchange(batches[number], sent, replies, gradients))
        return loss.item() / count

    def finish() -> None:
        sent, direct, call = homeward.popleft()
        gradient = call.result().to(sent.messages)
        if sent.messages.requires_grad:
            # The calibrator reads the clean states too, so some of their gradient never left.
            direct = torch.zeros_like(sent.clean) if direct is None else direct
            torch.autograd.backward([sent.messages, sent.clean], [gradient, direct])

    with ThreadPoolExecutor(2, "link") as calls:
        send(0)
        for number in range(len(batches)):
            if number + 1 < len(batches):
                send(number + 1)
            total += turn_round()
            if len(homeward) > 1:
                finish()
        while homeward:
            finish()
    return total


def apply(client: Client, step: int, batches: int, factor: float) -> None:
    """`factor` is the schedule's share of the learning rates."""
    training = client.job.training
    if client.link:
        client.link.step(step, batches if client.defence.trains_trunk else 0, factor * training.learning_rate)
    client.tuning.step(factor * training.learning_rate)
    client.head.step(factor * training.head_learning_rate)


def _norms(rows: torch.Tensor) -> torch.Tensor:
    """Without the first position, which would drown the rest."""
    return torch.linalg.vector_norm(rows[:, 1:], dim=(1, 2)) + 1e-12
