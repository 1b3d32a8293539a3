"""What is done with a finished split run: protected inference, and attacks on its transcript."""

import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from silotune.api.model_lock import model_lock
from silotune.api.predicting import answered, classified, read_inputs, typed_inputs
from silotune.api.split import ATTACKS, TRANSCRIPT, changes, connected, open_run, write_report
from silotune.data.readers.table import locate
from silotune.errors import InputError
from silotune.io.files import save_json
from silotune.schema.columns import Columns
from silotune.schema.split_run import Attacks
from silotune.server_app.adapters import open_adapter
from silotune.server_app.folder import held
from silotune.split.attacks.runner import attack
from silotune.split.inference import class_logits, generate
from silotune.split.trainer import restore
from silotune.split.transcript import read_transcript
from silotune.tasks.prediction import Prediction
from silotune.training.adapter import load_info, load_weights


@model_lock()
def split_predict(
    run: str | Path,
    texts: Sequence[str | tuple[str, str]] = (),
    *,
    file: str | Path | None = None,
    local: bool = False,
    overrides: Sequence[str] = (),
    max_new_tokens: int = 256,
) -> list[Prediction]:
    """Classify texts or generate answers through a server, under the run's defence, which has no formal guarantee."""
    if bool(texts) == (file is not None) or isinstance(texts, str):
        raise InputError("Give either a list of texts or a file to predict for.")
    folder, job = open_run(run, overrides)
    info = load_info(open_adapter(folder.path))
    if fixed := [key for key in changes(open_run(run)[1], job) if key not in ("model", "data")]:
        raise InputError(
            f"The run was trained with another `{fixed[0]}`. Set only `model`, [server], [compute] or [data]."
        )
    source = None if file is None else locate(str(file), Path.cwd())
    records = typed_inputs(texts, info) if source is None else read_inputs(source, job.data.over(Columns()), info)[0]
    with TemporaryDirectory() as state, connected(job, Path(state) if local else None) as client:
        restore(client, folder.checkpoint)
        weights = load_weights(folder.adapter, client.architecture)
        client.open(uuid.uuid4().hex)
        if client.link:
            for name in client.trunk_shapes():
                client.link.upload(name, torch.from_numpy(weights[name]))
        if job.traits.generates:
            return answered(records, generate(client, records, max_new_tokens))
        prompts = client.architecture.encoder(job.recipe.training).prompts(records)
        return classified(prompts, class_logits(client, prompts), job.recipe, {})


@model_lock()
def split_attack(run: str | Path, *, searches: int = 12, on_stage: Callable[[str], None] = lambda _: None) -> Attacks:
    """Measure how much text the server could read from a recorded run, and write attacks.json and the report.

    The slow attacks, such as TAG, LAMP and BiSR, run on only `searches` of the rows.
    """
    if searches < 0:
        raise InputError(f"`searches` is {searches}. Give 0 or more.")
    folder, job = open_run(run)
    with held(folder.path):
        attacks = attack(job, read_transcript(folder.path / TRANSCRIPT), searches, on_stage)
        save_json(folder.path / ATTACKS, attacks)
        write_report(folder)
    return attacks
