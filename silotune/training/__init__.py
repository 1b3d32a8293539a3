"""The backbone, LoRA, per-unit gradients and the local trainer."""
