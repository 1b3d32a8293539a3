"""Training steps with PEFT, with and without Opacus, through their public options only."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from opacus import PrivacyEngine
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils.rnn import pad_sequence

from silotune.data.record import Example
from silotune.schema.spec import Recipe
from silotune.training import hub
from silotune.training.architecture import Architecture

IGNORED = -100
_MULTIPLE = 8


@dataclass(frozen=True)
class Options:
    clipping: str | None = None
    """Opacus's `grad_sample_mode`, or None for no privacy."""
    micro_batch: int | None = None
    """None is the tutorial's one padded batch. A size also sorts by length, pads to a multiple of 8, and uses
    `logits_to_keep`."""
    fp32_adapters: bool = True
    """PEFT's default on a bf16 model."""


class ExampleLoss(torch.nn.Module):
    """Each example's mean loss. Ghost clipping sets `reduction` to get them one by one."""

    reduction = "sum"

    def forward(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        losses = cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), reduction="none")
        if labels.ndim == 2:
            losses = losses.view_as(labels).sum(1) / (labels != IGNORED).sum(1)
        return losses if self.reduction == "none" else losses.sum()


class Peer:
    def __init__(self, recipe: Recipe, options: Options, device: torch.device, dtype: torch.dtype) -> None:
        architecture = Architecture.of(recipe)
        self._options, self._device, self._pad = options, device, architecture.config.pad_token_id
        base, _ = hub.load_model(recipe.model, architecture.config, recipe.task, dtype)
        lora = LoraConfig(
            r=recipe.lora.rank, lora_alpha=2 * recipe.lora.rank, target_modules=list(architecture.adapted)
        )
        model: Any = get_peft_model(base.to(device), lora, autocast_adapter_dtype=options.fp32_adapters).train()
        if architecture.head:
            base.get_submodule(architecture.head).requires_grad_(True)
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        assert sum(parameter.numel() for parameter in trainable) == architecture.size
        optimizer: Any = torch.optim.AdamW(trainable, 1e-4, fused=options.micro_batch is not None or None)
        loss: Any = ExampleLoss()
        if options.clipping:
            model, optimizer, *rest = PrivacyEngine().make_private(
                module=model,
                optimizer=optimizer,
                criterion=loss,
                data_loader=torch.utils.data.DataLoader(range(2)),  # type: ignore[arg-type]
                noise_multiplier=1.0,
                max_grad_norm=1.0,
                loss_reduction="sum",
                poisson_sampling=False,
                grad_sample_mode=options.clipping,
            )
            loss = rest[0] if options.clipping == "ghost" else loss
        self._model, self._optimizer, self._loss = model, optimizer, loss

    def train(self, batches: Sequence[Sequence[Example]]) -> None:
        size = self._options.micro_batch
        for examples in batches:
            rows = sorted(examples, key=lambda example: len(example.ids)) if size else examples
            parts = [rows[start : start + (size or len(rows))] for start in range(0, len(rows), size or len(rows))]
            for part in parts:
                self._backward(part)
                if self._options.clipping:
                    # What Opacus's BatchMemoryManager does: clip each part, and add noise after the last.
                    self._optimizer.signal_skip_step(part is not parts[-1])
                if self._options.clipping or part is parts[-1]:
                    self._optimizer.step()
                    self._optimizer.zero_grad(set_to_none=True)

    def _backward(self, rows: Sequence[Example]) -> None:
        tensors = [torch.tensor(row.ids) for row in rows]
        tuned = self._options.micro_batch is not None
        # Fewer shapes mean fewer kernels to compile.
        extra = (0, -max(map(len, tensors)) % _MULTIPLE if tuned else 0)
        ids = pad(pad_sequence(tensors, batch_first=True, padding_value=self._pad), extra, value=self._pad)
        inputs: dict[str, Any] = {"input_ids": ids.to(self._device)}
        # A causal model with padding on the right needs no mask, and is faster without.
        if not (tuned and rows[0].targets):
            mask = pad(pad_sequence([torch.ones_like(row) for row in tensors], batch_first=True), extra)
            inputs["attention_mask"] = mask.to(self._device)
        if rows[0].targets:
            labels = torch.full_like(ids, IGNORED)
            for index, row in enumerate(rows):
                targets = torch.tensor(row.targets)
                labels[index, targets - 1] = ids[index, targets]
            inputs["use_cache"] = False
            if tuned:
                first = min(row.targets[0] - 1 for row in rows)
                inputs["logits_to_keep"] = kept = ids.shape[1] - first // _MULTIPLE * _MULTIPLE
                labels = labels[:, -kept:]
        else:
            labels = torch.tensor([row.record.label for row in rows])
        self._loss(self._model(**inputs).logits, labels.to(self._device)).backward()
