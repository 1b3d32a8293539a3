#!/bin/sh
# FedPower's grid: four GLUE tasks at three budgets. Repeat the command to go on after a stop.
# Usage: recipes/fedpower-glue.sh DATA OUT [options for `silotune compare`]
set -eu
data=${1:?name the folder of data sets} out=${2:?name a folder for the results}
shift 2

cells() {
    task=$1
    shift
    for epsilon in 3 6 9; do
        echo "$task at epsilon $epsilon"
        silotune compare "$(dirname "$0")/fedpower-glue.toml" --data-root "$data" --out "$out/$task-$epsilon" \
            --set "privacy.epsilon=$epsilon" "$@"
    done
}

cells sst2 "$@"
cells cola --set split.train=cola/train.tsv --set split.test=cola/dev.tsv \
    --set 'data.header=["source", "label", "mark", "sentence"]' "$@"
cells qqp --set split.train=qqp_part/train.json --set split.test=qqp_part/test.json \
    --set 'labels=["False", "True"]' "$@"
cells mnli --set split.train=mnli_part/train.json --set split.test=mnli_part/test.json \
    --set 'labels=["entailment", "neutral", "contradiction"]' --set 'data.exclude={label="-"}' "$@"
