"""Writing predictions as JSON Lines or CSV."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from silotune.errors import InputError
from silotune.io.files import csv_text

if TYPE_CHECKING:
    from silotune.api.predicting import Prediction


def check_destination(out: Path | None) -> None:
    if out is None:
        return
    if out.suffix.lower() not in (".csv", ".jsonl"):
        raise InputError(f"Cannot tell the format of {out}. End its name in .csv or .jsonl.")
    if out.exists():
        raise InputError(f"{out} exists already. Choose another name, or remove it.")
    if not out.parent.is_dir():
        raise InputError(f"The folder {out.parent} does not exist. Create it first.")


def write(predictions: Sequence["Prediction"], out: Path | None) -> None:
    if out is None:
        print("\n".join(json.dumps(_as_json(prediction)) for prediction in predictions))
        return
    with out.open("x", encoding="utf-8", newline="") as file:
        if out.suffix.lower() == ".jsonl":
            file.writelines(f"{json.dumps(_as_json(prediction))}\n" for prediction in predictions)
        else:
            rows = [_as_cells(prediction) for prediction in predictions]
            file.write(csv_text([rows[0], *(row.values() for row in rows)]))
    print(f"{len(predictions):,} predictions: {out}")


def _as_json(prediction: "Prediction") -> dict[str, Any]:
    if prediction.text is not None:
        return {"row": prediction.row, "text": prediction.text, "stopped": prediction.stopped}
    return {"row": prediction.row, "labels": prediction.labels, "probabilities": prediction.probabilities}


def _as_cells(prediction: "Prediction") -> dict[str, Any]:
    if prediction.text is not None:
        return _as_json(prediction)
    chances = {f"p({label})": round(chance, 6) for label, chance in prediction.probabilities.items()}
    return {"row": prediction.row, "prediction": "; ".join(prediction.labels), **chances}
