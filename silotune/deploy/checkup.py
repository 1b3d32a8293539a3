"""Whether a site could take a job now. The findings may quote records, so they are for the terminal and no log."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from silotune.data.advice import unpinned
from silotune.data.readers.limits import UNLIMITED
from silotune.data.readers.table import locate, located, read_table
from silotune.data.records import to_records, unsound_settings
from silotune.deploy.certificates import days_left
from silotune.deploy.gpu import compiler_fault, gpu_fault
from silotune.deploy.node import connection_of
from silotune.errors import InputError
from silotune.io.files import full_path
from silotune.privacy import keys
from silotune.privacy.approvals import Approvals
from silotune.privacy.budget import lifetime_of
from silotune.privacy.mechanisms import mechanism_named
from silotune.privacy.outbound_log import OutboundLog
from silotune.privacy.secure_sum import pinned
from silotune.runtime.fleet import clock_warning, connection_fault
from silotune.schema.settings import Training
from silotune.schema.site import Site
from silotune.schema.spec import Recipe
from silotune.schema.tasks import traits_of
from silotune.training.architecture import Architecture
from silotune.training.backbone import load_backbone
from silotune.training.hardware import choose_device, choose_dtype
from silotune.training.identity import backbone_digest

Level = Literal["ok", "warning", "problem"]
_Said = Iterator[tuple[Level, str]]

_LITTLE_SPACE, _FEW_DAYS = 2**30, 60


@dataclass(frozen=True)
class Finding:
    topic: str
    level: Level
    text: str


def checkup(site: Site, file: Path) -> Iterator[Finding]:
    folder = file.parent
    checks: dict[str, Callable[[], _Said]] = {
        "keys": partial(_keys, site, folder),
        "ledger": partial(_ledger, site, folder),
        **{f"data {name}": partial(_data, site, folder, name) for name in site.datasets},
        "device": partial(_device, site),
        **{f"model {name}": partial(_model, site, folder, name) for name in site.policy.models},
        "connection": partial(_connection, site, file),
    }
    for topic, check in checks.items():
        try:
            yield from (Finding(topic, level, text) for level, text in check())
        except InputError as error:
            yield Finding(topic, "problem", str(error))


def _keys(site: Site, folder: Path) -> _Said:
    held = full_path(site.keys, folder)
    keys.node_key(held)
    pinned(site, keys.roster_key(held), ())
    for name in (keys.NODE, keys.ROSTER):
        if (held / name).stat().st_mode & 0o077:
            yield "problem", f"Other users can read {held / name}. Run `chmod 600` on it."
    yield "ok", f"Both keys load. The roster has {len(site.roster.keys() - {site.name})} other sites."


def _ledger(site: Site, folder: Path) -> _Said:
    outbound = OutboundLog.of(site, folder)
    entries, _ = outbound.verify()
    for name in outbound.ledger.populations():
        lifetime_of(outbound.ledger, site, name)
    yield "ok", f"It agrees with the {len(entries):,} lines of the log."
    if Approvals(outbound.ledger).paused:
        yield "warning", "The site is paused. `silotune site unpause` ends that."
    if shutil.disk_usage(outbound.ledger.path).free < _LITTLE_SPACE:
        yield "warning", "Its disk has under a gigabyte free. A full disk stops the site."
    if unproved := sorted(name for name in site.policy.mechanisms if not mechanism_named(name).accounted):
        yield "warning", f"The policy permits '{unproved[0]}', under which no budget bounds what leaves."


def _data(site: Site, folder: Path, name: str) -> _Said:
    dataset, units = site.datasets[name], []
    task, columns = dataset.mapped_task(), located(dataset, folder)
    if task is None:
        raise InputError(f"[datasets.{name}] maps no task. Set `text` and `label`, or `prompt` and `response`.")
    asked = [each.spec for each in Approvals(OutboundLog.of(site, folder).ledger).all() if each.spec.dataset == name]
    labels = next((spec.labels for spec in reversed(asked) if spec.task == task), list(columns.labels or ()))
    task = next((spec.task for spec in reversed(asked) if dataset.maps(spec.task) and spec.traits.numeric), task)
    if traits_of(task).exclusive and not labels:
        # With no job to name the labels, any value will do: the column is read as a group.
        task, columns = "generation", columns.model_copy(update={"label": None, "group": columns.label})
    for file in filter(None, (dataset.train, dataset.test)):
        table = read_table(locate(file, folder), columns, UNLIMITED)
        yield from (("warning", f"{file}: {advice}") for advice in unpinned([table]))
        yield from (("problem", fault) for fault in unsound_settings(table, columns))
        found = to_records(table, columns, task, labels, strict=False)
        units.append({record.unit for record in found.records})
        text = f"{file} has {len(found.records):,} usable rows, of {len(units[-1]):,} units."
        yield ("ok", text) if found.records else ("problem", f"{text} Check the columns and filters.")
        if joined := table.joined:
            yield "ok", f"{joined.matched:,} rows have a match in {joined.file}, and {joined.unmatched:,} have none."
        if found.problems:
            yield "warning", f"{len(found.problems):,} rows count as zero. The first: {found.problems[0]}"
    if not 0.5 * dataset.size <= len(units[0]) <= 2 * dataset.size:
        yield "warning", f"The declared `size` of {dataset.size:,} is far from that, which wastes budget."
    if dataset.unit and len(units) > 1 and (both := units[0] & units[1]):
        yield "warning", f"{len(both):,} units are in both files, so scores would flatter and expose them."


def _device(site: Site) -> _Said:
    if site.compute.device.startswith(("auto", "cuda")) and (fault := gpu_fault(torch.version.cuda)):
        # Only where PyTorch sees no GPU does `auto` fall back on the CPU.
        if site.compute.device != "auto" or torch.cuda.is_available():
            raise InputError(fault)
        yield "warning", fault
    device = choose_device(site.compute)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    yield "ok", f"Training runs on {name}, in {str(choose_dtype(site.compute, device)).removeprefix('torch.')}."
    if device.type == "cuda" and (fault := compiler_fault()):
        yield "warning", fault
    if device.type == "cpu" and site.compute.device == "auto" and not fault and shutil.which("nvidia-smi"):
        yield "warning", "PyTorch sees no GPU. Check that `nvidia-smi` lists one, and CUDA_VISIBLE_DEVICES."


def _model(site: Site, folder: Path, name: str) -> _Said:
    source = site.model_source(name, folder)
    digest = backbone_digest(source)
    # Any model that generates can also classify, so this form suits them all.
    training = Training(mode="head" if site.compute.stream else "lora")
    load_backbone(Architecture.of(Recipe(model=name, labels=["a", "b"], training=training), source), site.compute)
    yield "ok", f"It loads. Its digest is {digest[:12]}."


def _connection(site: Site, file: Path) -> _Said:
    connection = connection_of(site, file)
    ca = full_path(connection.ca, file.parent)
    if fault := connection_fault(connection, ca, keys.node_key(full_path(site.keys, file.parent))):
        raise InputError(fault)
    yield "ok", f"{connection.address} answers, and knows this site's key."
    if warning := clock_warning(connection, ca):
        yield "warning", warning
    if (days := days_left(ca.read_bytes())) < _FEW_DAYS:
        yield "warning", f"{ca} expires in {days} days. Ask the operator for the renewed one."
