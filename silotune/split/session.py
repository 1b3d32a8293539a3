"""One client's adapter at the server, and the passes that it has under way."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from grpc import StatusCode
from transformers import DynamicCache

from silotune.split import trunk_pb2 as pb
from silotune.split.layers import Layers
from silotune.split.tuning import Tuning, trained_shapes
from silotune.split.wire import StatusError, invalid

_MOST_RANK = 1024
# In fp32: the weights, their gradient, Adam's two moments, and a copy of the three that are saved.
_BYTES_A_WEIGHT = 28
_MOST_MICRO_BATCHES = 4096


class Session:
    """Every method may be called again with the same arguments, and then changes nothing more."""

    def __init__(self, layers: Layers, owner: str, request: pb.OpenRequest, most_bytes: int) -> None:
        self.owner, self.run, self.step = owner, request.run, request.step
        self.used = time.monotonic()
        self.lock = threading.Lock()
        self._layers, self._indices, self._scaling = layers, range(request.first, request.stop), request.scaling
        if unknown := set(request.adapted) - layers.linear_shapes(self._indices).keys():
            raise invalid(f"These layers have no module {min(unknown)!r:.100} to adapt.")
        if request.adapted and not (0 < request.rank <= _MOST_RANK and 0 < request.scaling < math.inf):
            raise invalid(f"LoRA needs a rank from 1 to {_MOST_RANK} and a positive scaling.")
        shapes = trained_shapes(layers, self._indices, request.full, set(request.adapted), request.rank)
        weights = sum(map(math.prod, shapes.values()))
        self._most_bytes, self._own_bytes = most_bytes, _BYTES_A_WEIGHT * weights
        self._pass_bytes = weights * layers.dtype.itemsize if request.full else 0
        self._pending: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._answered: dict[int, torch.Tensor] = {}
        self._cache = DynamicCache()
        self._cached = (0, 0)
        self._last_generated: tuple[int, torch.Tensor] | None = None
        self._afford(0, "Lower `lora.rank`, or use LoRA rather than full tuning")
        self.tuning = Tuning(shapes, request.seed, layers.device)

    @contextmanager
    def busy(self) -> Iterator[None]:
        with self.lock:
            try:
                yield
            finally:
                self.used = time.monotonic()

    def admit(self, header: pb.Header) -> tuple[int, ...]:
        """The shape of a forward pass that this session has room for."""
        shape, layers = tuple(header.shape), self._layers
        if len(shape) != 3 or 0 in shape or shape[2] != layers.width:
            raise invalid(f"Hidden states have shape [rows, positions, {layers.width}], not {list(shape[:8])}.")
        if header.purpose not in pb.Purpose.values() or (header.offset and header.purpose != pb.GENERATE):
            raise invalid("The purpose is unknown, or takes no offset.")
        if header.offset + shape[1] > layers.positions:
            raise invalid(f"The model takes at most {layers.positions} positions.")
        if header.purpose == pb.TRAIN:
            self._pending.pop(header.micro_batch, None)
        depth = len(self._indices) if header.purpose == pb.TRAIN else 1
        keys = self._cache_bytes(shape[0] * shape[1]) if header.purpose == pb.GENERATE else 0
        self._afford(self._activation_bytes(shape, depth) + keys, "Lower `training.micro_batch_size` or `max_length`")
        return shape

    def forward(self, header: pb.Header, hidden: torch.Tensor) -> torch.Tensor:
        self.admit(header)
        if header.purpose == pb.GENERATE:
            return self._generate(header.offset, hidden)
        if header.purpose == pb.INFER:
            with torch.no_grad():
                return self._run(hidden)
        self._check_step(header.step)
        if header.micro_batch in self._answered or header.micro_batch >= _MOST_MICRO_BATCHES:
            raise StatusError(
                StatusCode.ABORTED, f"Micro-batch {header.micro_batch} is already finished, or the step has too many."
            )
        output = self._run(hidden.requires_grad_())
        self._pending[header.micro_batch] = hidden, output
        return output

    def gradient_shape(self, header: pb.Header) -> tuple[int, ...]:
        self._check_step(header.step)
        if header.micro_batch in self._answered:
            return tuple(self._answered[header.micro_batch].shape)
        if header.micro_batch not in self._pending:
            raise StatusError(StatusCode.ABORTED, f"Micro-batch {header.micro_batch} has had no forward pass.")
        return tuple(self._pending[header.micro_batch][1].shape)

    def backward(self, header: pb.Header, gradient: torch.Tensor) -> torch.Tensor:
        if tuple(gradient.shape) != self.gradient_shape(header):
            raise StatusError(StatusCode.ABORTED, "The forward pass was replaced while its gradient arrived.")
        if header.micro_batch not in self._answered:
            hidden, output = self._pending.pop(header.micro_batch)
            output.backward(gradient.to(output.device))
            assert hidden.grad is not None
            self._answered[header.micro_batch] = hidden.grad
        return self._answered[header.micro_batch]

    def apply(self, request: pb.StepRequest) -> None:
        if request.step + 1 == self.step:
            return
        self._check_step(request.step)
        if not 0 <= request.learning_rate <= 1000:
            raise invalid("The learning rate must be from 0 to 1000.")
        if request.micro_batches != len(self._answered):
            raise StatusError(
                StatusCode.ABORTED, f"The step has {len(self._answered)} gradients, not {request.micro_batches}."
            )
        self.tuning.step(request.learning_rate)
        self._pending, self._answered = {}, {}
        self.step += 1

    def tensor(self, name: str) -> torch.Tensor:
        if name not in self.tuning.tensors:
            raise invalid(f"This session trains no tensor {name!r:.100}.")
        return self.tuning.tensors[name]

    def _run(self, hidden: torch.Tensor, cache: DynamicCache | None = None, offset: int = 0) -> torch.Tensor:
        output = self._layers.run(self._indices, hidden, self.tuning.tensors, self._scaling, cache, offset)
        return output.to(hidden.dtype)

    @torch.no_grad()
    def _generate(self, offset: int, hidden: torch.Tensor) -> torch.Tensor:
        if offset == 0:
            self._cache, self._cached = DynamicCache(), (len(hidden), 0)
        elif self._last_generated and self._last_generated[0] == offset:
            return self._last_generated[1]
        if (len(hidden), offset) != self._cached:
            raise StatusError(StatusCode.ABORTED, "These positions do not follow those that the server holds.")
        output = self._run(hidden, self._cache, offset)
        self._cached, self._last_generated = (len(hidden), offset + hidden.shape[1]), (offset, output)
        return output

    def _check_step(self, step: int) -> None:
        if step != self.step:
            raise StatusError(StatusCode.ABORTED, f"The session is at step {self.step}, not {step}.")

    def _activation_bytes(self, shape: tuple[int, ...], depth: int) -> int:
        """An estimate: a layer keeps about a dozen vectors of the model's width, and four of its MLP's."""
        config, width = self._layers.config, self._layers.width
        inner = getattr(config, "intermediate_size", None) or 4 * width
        each = 12 * width + 4 * inner * getattr(config, "num_experts_per_tok", 1)
        return shape[0] * shape[1] * (depth * each * self._layers.dtype.itemsize + 16 * width) + self._pass_bytes

    def _cache_bytes(self, tokens: int) -> int:
        return 2 * tokens * self._layers.width * len(self._indices) * self._layers.dtype.itemsize

    def _afford(self, more: int, fix: str) -> None:
        passes = sum(self._activation_bytes(hidden.shape, len(self._indices)) for hidden, _ in self._pending.values())
        replies = sum(reply.nbytes for reply in self._answered.values())
        total = self._own_bytes + passes + replies + self._cache_bytes(math.prod(self._cached)) + more
        if total > self._most_bytes:
            raise StatusError(
                StatusCode.RESOURCE_EXHAUSTED,
                f"This would take about {total / 2**20:,.0f} MB, and a session may use "
                f"{self._most_bytes // 2**20:,}. {fix}, or have the server's --session-mb raised.",
            )
