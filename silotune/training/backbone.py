"""The frozen model with its LoRA layers, run on the fast path where it is known and a row at a time where not."""

import inspect
import logging
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from silotune.data.probe import PROBE_TEXTS
from silotune.data.record import Example, Record
from silotune.errors import InputError
from silotune.schema.settings import Compute, Training
from silotune.training import hardware
from silotune.training.architecture import Architecture
from silotune.training.assembly import assemble, checkpoint_layers, load_streamed
from silotune.training.cache import FrozenCache
from silotune.training.frozen import FrozenRows
from silotune.training.full import OwnWeights
from silotune.training.isolation import checked_shapes
from silotune.training.lora import AdapterContext
from silotune.training.packing import MicroBatch, Shape, pads, spans
from silotune.training.shapes import Shapes
from silotune.training.stacks import Stack, stack_for
from silotune.training.streaming import off_the_fast_path, streamed_layers
from silotune.training.weights import view
from silotune.training.word_rows import WordRows

log = logging.getLogger(__name__)

_STREAMED = "streamed"
_HEAD_INPUTS = 2**14


class Backbone:
    """Holds nothing private between calls, so sites in one process can share it."""

    def __init__(self, architecture: Architecture, compute: Compute) -> None:
        self.architecture = architecture
        self.device = hardware.choose_device(compute)
        asked = hardware.choose_dtype(compute, self.device)
        # In bf16, a small change to a weight would be rounded away.
        self.dtype = torch.float32 if architecture.full else asked
        self._mixed = asked != self.dtype
        self.hidden_size: int = getattr(architecture.config.get_text_config(), "hidden_size", 1)
        self.max_tokens = hardware.choose_tokens(compute, self.device, self.hidden_size * architecture.depth)
        self.context = AdapterContext(self.device)
        self.streamed = streamed_layers(architecture, compute)
        """How many layers, from the input, are read from disk whenever they are needed."""
        self._disk = load_streamed(architecture, self.dtype, self.device, self.streamed) if self.streamed else None
        self.model = assemble(architecture, compute, self.device, self.dtype, self.context, self._disk)
        self.own = OwnWeights(self.model, architecture) if architecture.full else None
        self._checkpointing = compute.checkpointing
        self._shapes: dict[int, Shapes] = {}
        self.word_rows = next((module for module in self.model.modules() if isinstance(module, WordRows)), None)
        if self.word_rows and not self._scores_words_by_rows(self.word_rows):
            raise InputError(
                f"The {architecture.config.model_type} model's scores for words are not simply those of its output "
                "layer, which label words need. Use another model, or remove [label_words]."
            )
        fills_masks, per_token = architecture.form == "fill-mask", architecture.traits.per_token
        self.stack: Stack | None = stack_for(self.model, architecture.mean_pooling, fills_masks, per_token)
        if self.stack and not self._agrees_with_stock():
            if self.streamed:
                raise off_the_fast_path(architecture)
            log.warning("This model differs from others of its family, so it will run one row at a time.")
            self.stack = None
        if compute.checkpointing and not self.stack:
            checkpoint_layers(self.model)
        if self.device.type == "cpu":
            hardware.keep_freed_memory()

    @contextmanager
    def adapted(self, flat: torch.Tensor) -> Iterator[None]:
        """Apply the adapters in a flat vector of trainable weights."""
        cast, before = flat.to(self.device, self.dtype), (self.context.tensors, self.context.gradients)
        self.context.tensors = {slot.name: view(cast, slot) for slot in self.architecture.slots}
        try:
            if self.own:
                self.own.change(cast)
            yield
        finally:
            if self.own:
                self.own.change(None)
            self.context.tensors, self.context.gradients = before

    def mixed_precision(self) -> torch.autocast:
        """For full fine-tuning, where bf16 is asked for: products in that, and weights and their gradients in fp32."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self._mixed)

    def batches(
        self, examples: Sequence[Example], isolated: bool = False, max_rows: int = 4096
    ) -> Iterator[tuple[slice, MicroBatch]]:
        """Cut examples, in order, into micro-batches for `forward`."""
        if not self.architecture.head_only:
            return self.passes(examples, isolated, max_rows)
        # Only the head's inputs are kept, and `FrozenRows` makes its own passes.
        cuts = spans([self.positions(example) for example in examples], _HEAD_INPUTS, max_rows, pads(self.device))
        return ((span, self.batch(examples[span], isolated)) for span in cuts)

    def passes(
        self, examples: Sequence[Example], isolated: bool, max_rows: int = 4096
    ) -> Iterator[tuple[slice, MicroBatch]]:
        """Cut examples, in order, into passes through the layers."""
        lengths = [len(example.ids) for example in examples]
        if isolated:
            return ((span, self.batch(examples[span], True, shape)) for span, shape in self.shapes.cut(lengths))
        cuts = spans(lengths, self.max_tokens, max_rows if self.stack else 1, pads(self.device))
        return ((span, self.batch(examples[span])) for span in cuts)

    @cached_property
    def frozen(self) -> FrozenRows:
        # A cycle would keep the model in memory until the garbage collector ran.
        return FrozenRows(weakref.proxy(self))

    @property
    def shapes(self) -> Shapes:
        """Those in which rows may share a pass and stay isolated. Kernels divide their work by the thread count."""
        threads = torch.get_num_threads()
        if threads not in self._shapes:
            self._shapes[threads] = checked_shapes(self)
        return self._shapes[threads]

    def drop_largest_shape(self) -> bool:
        """False if there is none. Whatever is left of the shapes still gives a row the same bits."""
        shapes = self.shapes
        self._shapes[torch.get_num_threads()] = replace(shapes, sizes=shapes.sizes[:-1])
        return bool(shapes.sizes)

    def read_from_disk(self) -> None:
        """The last streamed layer and the first, which raises if the checkpoint has gone."""
        if self._disk:
            self._disk.hold(self.streamed - 1)
            self._disk.hold(0)

    def batch(self, examples: Sequence[Example], isolated: bool = False, shape: Shape | None = None) -> MicroBatch:
        pad_id, prompt = self.architecture.config.pad_token_id or 0, self.architecture.prompt
        return MicroBatch(examples, self.device, pad_id, prompt, isolated=isolated, shape=shape)

    def forward(self, batch: MicroBatch, cache: FrozenCache | None = None) -> torch.Tensor:
        """What the final linear layer reads: [rows, features] where texts are pooled, and else [tokens, hidden].

        Generation comes here on the fast path only.
        """
        stack = self.stack
        if self.architecture.head_only:
            rows = self.frozen.of(batch, cache)
            return torch.cat(rows) if self.architecture.traits.pools else _side_by_side(rows, batch)
        if stack is None:
            return self._stock_features(batch.examples[0])
        if self._lowest == 0 or (cache is None and not self.streamed):
            with torch.set_grad_enabled(self.own is not None and torch.is_grad_enabled()):
                hidden = self._layers(stack, range(self._lowest), stack.embed(batch), batch)
        else:
            hidden = _side_by_side(self.frozen.of(batch, cache), batch)
        return self._finished(stack, self._lowest, hidden, batch)

    def positions(self, example: Example) -> int:
        """How many vectors `forward` gives for a row."""
        return 1 if self.architecture.traits.pools else len(example.ids)

    def rows(self, batch: MicroBatch, outputs: torch.Tensor) -> Sequence[torch.Tensor]:
        """Each row's part of what `forward` gave."""
        return outputs.split(1) if self.architecture.traits.pools else _of_each_row(outputs, batch)

    def whole(self, batch: MicroBatch) -> torch.Tensor:
        """As `forward`, in this very batch and through every layer of the fast path."""
        assert self.stack is not None
        if not self.streamed:
            return self._finished(self.stack, 0, self.stack.embed(batch), batch)
        if _STREAMED not in batch.memo:
            self.stream([batch])
        return self._finished(self.stack, self.streamed, batch.memo.pop(_STREAMED), batch)

    @torch.no_grad()
    def stream(self, batches: Sequence[MicroBatch]) -> None:
        """Take these batches through the streamed layers, reading each layer once. `whole` goes on from there."""
        assert self.stack is not None
        assert self._disk is not None
        hidden = [self.stack.embed(batch) for batch in batches]
        for index in range(self.streamed):
            self._disk.hold(index)
            for at, batch in enumerate(batches):
                hidden[at] = self._layers(self.stack, range(index, index + 1), hidden[at], batch)
        for batch, output in zip(batches, hidden, strict=True):
            batch.memo[_STREAMED] = output

    def frozen_outputs(self, batches: Sequence[MicroBatch]) -> list[torch.Tensor]:
        """For each row of these passes, the output of the layers that no adapter touches."""
        if self.streamed:
            self.stream(batches)
        return [row for batch in batches for row in self._frozen_output(batch)]

    def stock(self, example: Example, model: Any = None, **options: Any) -> Any:
        """The model's own forward pass on one row. With nothing else in the pass, nothing can couple two units."""
        batch = self.batch([example])
        if example.type_ids and "token_type_ids" in self.stock_arguments:
            options["token_type_ids"] = batch.type_ids[None]
        if "use_cache" in self.stock_arguments:
            options["use_cache"] = False
        ids = batch.ids[None]
        return (self.model if model is None else model)(input_ids=ids, attention_mask=torch.ones_like(ids), **options)

    def _stock_features(self, example: Example) -> torch.Tensor:
        """[positions, features], where there is a head."""
        prompt = self.architecture.prompt
        if prompt is None or self.word_rows is None:
            return self.stock(example).logits.flatten(0, -2)
        seen: list[torch.Tensor] = []
        with self.word_rows.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            self.stock(example)
        return seen[0][:, prompt.position(example.ids)]

    @cached_property
    def stock_arguments(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.model.forward).parameters)

    @cached_property
    def probe(self) -> list[Example]:
        """Public text, as examples."""
        if self.architecture.prompt:
            pairs = PROBE_TEXTS[::-1] if len(self.architecture.prompt.blanks) > 1 else [None] * len(PROBE_TEXTS)
            records = [Record(row, str(row), text, pairs[row]) for row, text in enumerate(PROBE_TEXTS)]
            return self.architecture.encoder(Training(max_length=self.architecture.longest_input)).prompts(records)
        encoded = self.architecture.tokenizer(list(PROBE_TEXTS))["input_ids"]
        return [Example(Record(row, str(row)), tuple(ids[:64])) for row, ids in enumerate(encoded)]

    @cached_property
    def probe_features(self) -> torch.Tensor:
        """A classifier's features for the public text, with no adapter."""
        with torch.no_grad():
            rows = [row for _, batch in self.batches(self.probe) for row in self.rows(batch, self.forward(batch))]
        # The markers at a text's ends are unlike any word.
        return torch.cat([row[1:-1] if len(row) > 2 else row for row in rows]).float()

    @cached_property
    def _lowest(self) -> int:
        return min(self.architecture.adapted.values(), default=0)

    def _layers(self, stack: Stack, indices: range, hidden: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
        for index in indices:
            pool = self.architecture.traits.pools and index == stack.depth - 1
            if self._checkpointing and torch.is_grad_enabled():
                hidden = checkpoint(stack.block, index, hidden, batch, pool, use_reentrant=False)
            else:
                hidden = stack.block(index, hidden, batch, pool)
        return hidden

    def _frozen_output(self, batch: MicroBatch) -> Sequence[torch.Tensor]:
        stack = self.stack
        if stack is None:
            return [self._stock_features(example) for example in batch.examples]
        if self.architecture.head_only:
            return self.rows(batch, self.whole(batch))
        if self.streamed:
            hidden = batch.memo.pop(_STREAMED)
        else:
            hidden = self._layers(stack, range(self._lowest), stack.embed(batch), batch)
        return _of_each_row(hidden, batch)

    def _finished(self, stack: Stack, first: int, hidden: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
        outputs = stack.finish(self._layers(stack, range(first, stack.depth), hidden, batch))
        return outputs[: len(batch)] if self.architecture.traits.pools else outputs

    @torch.no_grad()
    def _scores_words_by_rows(self, rows: WordRows) -> bool:
        """Some models scale their output layer's result, add to it, or use its weights without calling it. Stock code
        would then give other probabilities than were trained."""
        example, prompt = self.probe[0], self.architecture.prompt
        assert prompt is not None
        try:
            theirs = self.stock(example).logits[:, prompt.position(example.ids)].float()
            ours = rows.capped(rows(self._stock_features(example))).float()
            return self._close(ours, theirs)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError):
            return False

    @torch.no_grad()
    def _agrees_with_stock(self) -> bool:
        """A configuration may switch on something that the fast path lacks. Compare the two on public text."""
        example = self.probe[0]
        ours = self.whole(self.batch([example])).float()
        if self.architecture.head:
            theirs = self._stock_features(example).float()
        else:
            theirs = self.stock(example, self.model.base_model).last_hidden_state[0].float()
        return self._close(ours, theirs)

    def _close(self, ours: torch.Tensor, theirs: torch.Tensor) -> bool:
        tolerance = 1e-3 if self.dtype == torch.float32 else 0.1
        return bool((ours - theirs).norm() <= tolerance * theirs.norm())


def _of_each_row(tokens: torch.Tensor, batch: MicroBatch) -> list[torch.Tensor]:
    return [tokens[start : start + length] for start, length in zip(batch.starts, batch.lengths, strict=True)]


def _side_by_side(rows: Sequence[torch.Tensor], batch: MicroBatch) -> torch.Tensor:
    sized = zip(rows, batch.widths, strict=True)
    return batch.joined([row if len(row) == width else pad(row, (0, 0, 0, width - len(row))) for row, width in sized])


@lru_cache(maxsize=1)
def load_backbone(architecture: Architecture, compute: Compute) -> Backbone:
    return Backbone(architecture, compute)
