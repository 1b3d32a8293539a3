"""Writing predictions as JSON Lines or CSV."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from silotune.errors import InputError
from silotune.io.atomic import write_new
from silotune.io.files import csv_text

if TYPE_CHECKING:
    from silotune.tasks.prediction import Prediction


def check_destination(out: Path | None) -> None:
    if out is None:
        return
    if out.suffix.lower() not in (".csv", ".jsonl"):
        raise InputError(f"Cannot tell the format of {out}. End its name in .csv or .jsonl.")
    if out.exists():
        raise InputError(f"{out} exists already. Choose another name, or remove it.")
    if not out.parent.is_dir():
        raise InputError(f"The folder {out.parent} does not exist. Create it first.")


def write(predictions: Sequence["Prediction"], out: Path | None, *, redact: bool = False) -> None:
    if out is None:
        print("\n".join(json.dumps(_as_json(prediction, redact)) for prediction in predictions))
        return
    if out.suffix.lower() == ".jsonl":
        text = "".join(f"{json.dumps(_as_json(prediction, redact))}\n" for prediction in predictions)
    else:
        rows = [_as_cells(prediction, redact) for prediction in predictions]
        text = csv_text([rows[0], *(row.values() for row in rows)])
    write_new(out, text.encode())
    print(f"{len(predictions):,} predictions: {out}")


def _as_json(prediction: "Prediction", redact: bool) -> dict[str, Any]:
    """Redacted output holds nothing of what was taken out."""
    own: dict[str, Any] = {"labels": prediction.labels, "probabilities": prediction.probabilities}
    if redact:
        own = {"text": prediction.redacted}
    elif prediction.entities is not None:
        own = {"entities": [asdict(entity) for entity in prediction.entities]}
    elif prediction.value is not None:
        own = {"value": prediction.value}
    elif prediction.text is not None:
        own = {"text": prediction.text, "stopped": prediction.stopped}
    return _with_kept(prediction, own)


def _as_cells(prediction: "Prediction", redact: bool) -> dict[str, Any]:
    if not prediction.probabilities:
        cells = _as_json(prediction, redact).items()
        return {key: json.dumps(cell, ensure_ascii=False) if isinstance(cell, list) else cell for key, cell in cells}
    chances = {f"p({label})": round(chance, 6) for label, chance in prediction.probabilities.items()}
    return _with_kept(prediction, {"prediction": "; ".join(prediction.labels), **chances})


def _with_kept(prediction: "Prediction", own: dict[str, Any]) -> dict[str, Any]:
    """A kept column whose name the prediction uses too becomes `input.NAME`."""
    kept = {f"input.{name}" if name in own or name == "row" else name: cell for name, cell in prediction.kept.items()}
    return {"row": prediction.row} | kept | own
