#!/bin/sh
# The memorization paper's whole grid, for a GPU: every rank and defence, long canaries, and prompts up to 500 tokens.
# Usage: recipes/memorization-grid.sh DATA OUT [options for `silotune compare`]
set -eu
data=${1:?name the folder of data sets} out=${2:?name a folder for the results}
shift 2

exec silotune compare "$(dirname "$0")/memorization.toml" --data-root "$data" --out "$out" \
    --set model=HuggingFaceTB/SmolLM2-1.7B --set rounds=20 --set training.local_steps=100 \
    --set training.learning_rate=0.0005 --set training.max_length=1024 \
    --set canaries.count=100 --set canaries.words=360 --set 'audit.prefixes=[10, 50, 100, 200, 500]' \
    --set sites.medmcqa.max_train_units= --set sites.pubmedqa.max_train_units= --set sites.wikidoc.max_train_units= \
    --set 'compare.set.full=["training.mode=full", "training.learning_rate=0.00005"]' \
    --set 'compare.set.pooled=["training.mode=full", "training.learning_rate=0.00005"]' \
    --set 'compare.set.rank-16=["lora.rank=16", "lora.alpha=16"]' \
    --set 'compare.set.rank-256=["lora.rank=256", "lora.alpha=64"]' \
    --set 'compare.set.clipping=["defences.gradient_clip=0.05"]' \
    --set 'compare.set.noise=["defences.weight_noise=0.001"]' \
    --set 'compare.set.neftune=["defences.neftune=15"]' \
    --set 'compare.set.all-defences=["defences={goldfish=4, gradient_clip=0.05, weight_noise=0.001, neftune=15}"]' \
    --set 'compare.arms=["full", "pooled", "rank-4", "rank-16", "job", "rank-256", "goldfish", "clipping", "noise",
        "neftune", "all-defences", "dp-sgd"]' "$@"
