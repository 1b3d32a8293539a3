"""The final adapter at a site. The server sends only tensors; the site writes every file itself."""

from pathlib import Path

from silotune.errors import RefusalError
from silotune.io.atomic import replacing_folder
from silotune.schema.run import AdapterInfo
from silotune.training.adapter import load_weights, save_adapter
from silotune.training.architecture import Architecture, Weights
from silotune.training.weights import digest_of


def keep_adapter(folder: Path, info: AdapterInfo, architecture: Architecture, weights: Weights, card: str) -> None:
    """A run has one final adapter, so that the one that was audited cannot be replaced."""
    weights = {name: value.astype("float32") for name, value in weights.items()}
    if folder.exists():
        if digest_of(load_weights(folder, architecture)) != digest_of(weights):
            raise RefusalError("adapter", "The site already holds another final adapter of this run.")
        return
    with replacing_folder(folder) as partial:
        save_adapter(partial, info, weights, architecture.source)
        (partial / "README.md").write_text(card, encoding="utf-8")


def site_card(site: str, run: str, job: str, statement: str) -> str:
    return (
        f"# A federated adapter, as received at {site}\n\n"
        f"Run `{run}` of the job `{job}`. For this site's records: {statement}.\n\n"
        "The site cannot check how the server made these weights. Try them with `silotune site evaluate` and "
        "`silotune audit --site` before use. The operator has the full model card.\n"
    )
