"""Taking the result out of a run folder."""

import shutil
from pathlib import Path

from silotune.api.model_lock import model_lock
from silotune.errors import FullDiskError, InputError
from silotune.io.checksums import checksummed_folder
from silotune.io.files import full_path, save_json
from silotune.server_app.adapters import open_adapter
from silotune.server_app.card import merged_card
from silotune.training.adapter import CALIBRATION, load_calibration, load_info, load_weights
from silotune.training.architecture import Architecture
from silotune.training.merging import save_merged


@model_lock()
def export(run: str | Path, out: str | Path, *, merged: bool = False, model: str | None = None) -> Path:
    """Copy the adapter of a run folder or an adapter folder to `out`, or with `merged` write a whole model there.

    `model` says where the base model is, if it has moved.
    """
    folder, out = open_adapter(Path(run), with_card=True), full_path(out)
    check_destination(out, folder)
    recipe = load_info(folder).recipe
    recipe = recipe.model_copy(update={"model": model or recipe.model})
    weights = load_weights(folder, Architecture.of(recipe))
    try:
        with checksummed_folder(out) as partial:
            if merged:
                save_merged(partial, recipe, weights)
                if calibration := load_calibration(folder):
                    save_json(partial / CALIBRATION, calibration)
                if (card := folder / "README.md").exists():
                    (partial / "README.md").write_text(
                        merged_card(card.read_text("utf-8", "replace")), encoding="utf-8"
                    )
            else:
                shutil.copytree(folder, partial, dirs_exist_ok=True)
    except FullDiskError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Choose another place.") from None
    return out


def check_destination(out: Path, adapter: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. Choose another place.")
    if out.resolve().is_relative_to(adapter.resolve()):
        raise InputError(f"{out} is inside the adapter folder. Choose another place.")
