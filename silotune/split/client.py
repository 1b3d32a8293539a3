"""The client's part of the model: the embeddings, the first and last layers, and the head."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, linear
from transformers import DynamicCache

from silotune.data.record import UNSUPERVISED, Example
from silotune.privacy.stream import SecureStream
from silotune.schema.split import SplitJob
from silotune.split import trunk_pb2 as pb
from silotune.split.calibrator import Calibrator
from silotune.split.guard import Guard, Layout, public_tokens, secret_supports
from silotune.split.layers import Layers, fingerprint, trunk_of
from silotune.split.link import Link
from silotune.split.mixing import Mixture
from silotune.split.tuning import Shapes, Tuning, initial, trained_shapes
from silotune.tasks.multi_label import flags_of
from silotune.training.architecture import Architecture, Weights
from silotune.training.weights import shapes_of

_PASSAGE = 32


@dataclass(frozen=True)
class Outbound:
    """Some rows on their way to the server, and what is needed to read the reply."""

    layout: Layout
    clean: torch.Tensor
    private: torch.Tensor
    """The hidden states that went into the mixture: `clean` with any noise."""
    mixture: Mixture
    messages: torch.Tensor
    """[rows * messages, positions, width], in the wire's type. The only field that leaves."""


class Client:
    """Without a `link`, the first layers feed the last directly."""

    def __init__(self, job: SplitJob, link: Link | None, stream: SecureStream | None = None) -> None:
        self.job, self.link, self.defence = job, link, job.defence
        self.trunk = trunk_of(job.model, job.cut)
        self.architecture = architecture = Architecture.of(job.recipe)
        self._front, self._back = range(job.cut.front), range(self.trunk.stop, self.trunk.stop + job.cut.back)
        held = [*self._front, *self._back]
        self.layers = layers = Layers(job.model, held, job.compute, ends=True, vocabulary=job.traits.generates)
        self._fingerprint = fingerprint(job.model) if link else ""
        trained = held if job.defence.send_gradients else self._back
        shapes = trained_shapes(layers, trained, architecture.full, architecture.adapted, architecture.rank)
        self.tuning = Tuning(shapes, job.seed, layers.device)
        heads = {slot.name: slot.shape for slot in architecture.slots if slot.kind == "head"}
        self.head = Tuning(heads, job.seed, layers.device)
        self._feature_sizes = torch.ones(layers.width, device=layers.device)
        self.calibrator = Calibrator(layers.width).to(layers.device)
        tokenizer, stream = architecture.tokenizer, stream or SecureStream()
        public, secret = public_tokens(job.data.public, tokenizer), secret_supports(job.data.supports, tokenizer)
        self.guard = Guard(job.defence, public, tokenizer, layers.positions, self.front, stream, secret)

    def open(self, run: str, step: int = 0, digest: str = "") -> None:
        if self.link:
            names = self.trunk_shapes()
            request = pb.OpenRequest(run=run, model=self._fingerprint, step=step, digest=digest, seed=self.job.seed)
            request.first, request.stop = self.trunk.start, self.trunk.stop
            request.rank, request.scaling = self.architecture.rank, self.architecture.scaling
            request.full = self.architecture.full and bool(names)
            request.adapted.extend(name for name in self.architecture.adapted if f"{name}.lora_A.weight" in names)
            self.link.open(request)

    def trunk_shapes(self) -> Shapes:
        """The tensors that the server trains."""
        inside = tuple(f"{self.layers.prefix(index)}." for index in self.trunk if self.defence.trains_trunk)
        return {name: shape for name, shape in shapes_of(self.architecture).items() if name.startswith(inside)}

    def front(self, ids: torch.Tensor, cache: DynamicCache | None = None, offset: int = 0) -> torch.Tensor:
        return self._run(self._front, self.layers.embed(ids, offset), cache, offset).float()

    def back(self, hidden: torch.Tensor, cache: DynamicCache | None = None, offset: int = 0) -> torch.Tensor:
        return self.layers.finish(self._run(self._back, hidden, cache, offset))

    def send(self, layout: Layout) -> Outbound:
        clean, mixture = self.front(layout.ids), self.guard.mixture(len(layout.ids))
        private = self.guard.noised(clean)
        messages = self.guard.messages(private, self.guard.supports(layout.ids), mixture, self.front)
        return Outbound(layout, clean, private, mixture, self.for_wire(messages))

    def for_wire(self, messages: torch.Tensor) -> torch.Tensor:
        return messages.flatten(0, 1).to(self.layers.dtype)

    def exchange(self, messages: torch.Tensor, purpose: pb.Purpose = pb.INFER, **place: int) -> torch.Tensor:
        return self.link.forward(messages, purpose, **place) if self.link else messages.detach()

    def decode(self, mixture: Mixture, replies: torch.Tensor) -> torch.Tensor:
        return mixture.decode(replies.to(self.layers.device).float().unflatten(0, mixture.key.shape))

    def corrected(self, decoded: torch.Tensor, clean: torch.Tensor, offset: int = 0) -> torch.Tensor:
        return self.calibrator(decoded, clean, offset) if self.defence.calibration else decoded

    def logits(self, features: torch.Tensor, layout: Layout, examples: Sequence[Example]) -> torch.Tensor:
        """A row for each example, or in generation for each token to predict. Secret tokens have none."""
        rows, places = [], []
        pad = self.architecture.config.pad_token_id
        for row, (example, own) in enumerate(zip(examples, layout.places, strict=True)):
            if self.job.traits.generates:
                read = [target - 1 for target in example.targets]
            else:
                read = [max((at for at, token in enumerate(example.ids) if token != pad), default=0)]
            rows += [row] * len(read)
            places += [own[at] for at in read]
        if self.job.traits.generates:
            return linear(features[rows, places], self.layers.output_weights).float()
        return linear(features[rows, places].float(), *self._head().values())

    def losses(self, logits: torch.Tensor, examples: Sequence[Example]) -> torch.Tensor:
        """One for each row of `logits`."""
        if self.job.traits.independent:
            flags = logits.new_tensor(flags_of([example.record for example in examples], logits.shape[1]))
            each = binary_cross_entropy_with_logits(logits, flags.clamp(min=0), reduction="none")
            return each.where(flags != UNSUPERVISED, 0.0).sum(1)
        tokens = [example.ids[at] for example in examples for at in example.targets]
        wanted = tokens if self.job.traits.generates else [example.record.label for example in examples]
        return cross_entropy(logits, torch.tensor(wanted, device=logits.device), reduction="none")

    @torch.no_grad()
    def measure_features(self) -> None:
        """A few features are a hundred times the rest. The head trains on evened ones, and is saved as a plain one."""
        if self.head.tensors:
            passages = self.guard.opening.split(self.job.training.micro_batch_size)
            parts = [self.back(self.exchange(self.for_wire(self.front(ids)[:, None]))) for ids in passages]
            self._feature_sizes = torch.cat(parts)[:, 1:].float().square().mean((0, 1)).sqrt().clamp(min=1e-3)

    @torch.no_grad()
    def calibrate(self, tokens: int) -> tuple[float, float]:
        """Public passages go through the trunk twice: as they are, and as private rows would."""
        decoded, clean, true = [], [], []
        for ids in self.guard.passages(tokens // _PASSAGE, _PASSAGE).split(self.job.training.micro_batch_size):
            sent = self.send(Layout(ids, []))
            decoded.append(self.decode(sent.mixture, self.exchange(sent.messages)))
            clean.append(sent.clean)
            true.append(self.exchange(self.for_wire(sent.clean[:, None])).to(sent.clean))
        return self.calibrator.fit(torch.cat(decoded), torch.cat(clean), torch.cat(true))

    def state(self) -> dict[str, torch.Tensor]:
        calibrator = self.calibrator.state_dict(prefix="calibrator/")
        return self.tuning.state() | self.head.state() | calibrator | {"feature_sizes": self._feature_sizes}

    def restore(self, state: Mapping[str, torch.Tensor]) -> None:
        self.tuning.restore(state)
        self.head.restore(state)
        self.calibrator.load_state_dict({key: state[f"calibrator/{key}"] for key in self.calibrator.state_dict()})
        self._feature_sizes = state["feature_sizes"].to(self.layers.device)

    @torch.no_grad()
    def weights(self) -> Weights:
        """Both sides' tensors as one adapter. Those that nobody trained change nothing."""
        found = self.tuning.tensors | self._head()
        if self.link:
            found |= {name: self.link.download(name, shape) for name, shape in self.trunk_shapes().items()}
        return {
            name: (found[name] if name in found else initial(name, shape, self.job.seed)).detach().float().cpu().numpy()
            for name, shape in shapes_of(self.architecture).items()
        }

    def _head(self) -> dict[str, torch.Tensor]:
        return {name: weight / self._feature_sizes for name, weight in self.head.tensors.items()}

    def _run(self, indices: range, hidden: torch.Tensor, cache: DynamicCache | None, offset: int) -> torch.Tensor:
        return self.layers.run(indices, hidden, self.tuning.tensors, self.architecture.scaling, cache, offset)
