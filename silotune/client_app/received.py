"""The final adapter at a site. The server sends only tensors; the site writes every file itself."""

from pathlib import Path

from silotune.errors import RefusalError
from silotune.io.checksums import checksummed_folder
from silotune.schema.calibration import Calibration
from silotune.schema.run import AdapterInfo
from silotune.training.adapter import load_calibration, load_weights, save_adapter
from silotune.training.architecture import Architecture, Weights
from silotune.training.weights import digest_of


def keep_adapter(
    folder: Path,
    info: AdapterInfo,
    architecture: Architecture,
    weights: Weights,
    card: str,
    calibration: Calibration | None = None,
) -> None:
    """A run has one final adapter, so that the one that was audited cannot be replaced."""
    weights = {name: value.astype("float32") for name, value in weights.items()}
    if folder.exists():
        if (
            digest_of(load_weights(folder, architecture)) != digest_of(weights)
            or load_calibration(folder) != calibration
        ):
            raise RefusalError("adapter", "The site already holds another final adapter of this run.")
        return
    with checksummed_folder(folder) as partial:
        save_adapter(partial, info, weights, architecture.source, calibration)
        (partial / "README.md").write_text(card, encoding="utf-8")


def site_card(site: str, run: str, job: str, statement: str, lifetime: str) -> str:
    return (
        f"# A federated adapter, as received at {site}\n\n"
        f"It came as the result of run `{run}`, of the job `{job}`.\n\n"
        "**The site cannot check how the server made these weights, so this card gives no epsilon for them.**\n\n"
        f"- What this site sent for training in that one run: {statement}.\n"
        "- The server may have begun from an earlier adapter (`start_from`), or mixed in other runs on the same "
        "patients. What those spent or leaked comes on top.\n"
        f"- All that this site had sent about these patients when the adapter came: {lifetime}\n\n"
        "Try the weights with `silotune site evaluate` and `silotune audit --site` before use. The operator has the "
        "full model card.\n"
    )
