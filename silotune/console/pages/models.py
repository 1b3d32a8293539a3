"""The models that the site has received: was each worth it, and what does it give away?"""

import pathlib
from datetime import UTC, datetime
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Path, Response

from silotune.console.guard import Visit, Visiting
from silotune.console.rendering import PageNumber, Paging, go_to, show
from silotune.deploy.activity import received_adapters, result_folder, specs_of
from silotune.io.files import load_json
from silotune.report.audit_tables import audit_tables
from silotune.report.findings import audit_findings, own_comparison_table, own_findings
from silotune.schema.audit import Audit
from silotune.schema.study import OwnComparison

router = APIRouter()

Run = Annotated[str, Path(pattern=r"^[0-9a-f]{32}$")]
_ON_A_PAGE = 20


@router.get("/models")
def listing(visit: Visiting, page: PageNumber = 1) -> Response:
    held = received_adapters(visit.hospital.site, visit.hospital.folder)[::-1]
    shown = held[(page - 1) * _ON_A_PAGE :][:_ON_A_PAGE]
    specs = specs_of(visit.outbound.ledger, [path.name for path in shown])
    models = [
        (path.name, _written(path), specs.get(path.name), [file.exists() for file in _results(visit, path.name)])
        for path in shown
    ]
    return show(visit, "models.html", models=models, paging=Paging(page, _ON_A_PAGE, len(held)))


@router.get("/models/{run}")
def detail(visit: Visiting, run: Run) -> Response:
    adapter, spec = _adapter(visit, run), specs_of(visit.outbound.ledger, [run]).get(run)
    dataset = visit.hospital.site.datasets.get(spec.dataset) if spec else None
    evaluated, audited = _results(visit, run)
    results = {}
    if evaluated.exists():
        compared = load_json(evaluated, OwnComparison)
        results["evaluate"] = _written(evaluated), own_findings(compared), [own_comparison_table(compared)]
    if audited.exists():
        audit = load_json(audited, Audit)
        results["audit"] = _written(audited), audit_findings(audit), audit_tables({"": audit})
    tasks = visit.services.tasks
    return show(
        visit,
        "model.html",
        run=run,
        spec=spec,
        adapter=adapter,
        site_file=visit.hospital.file,
        received=_written(adapter),
        results=results,
        tasks={"evaluate": tasks.latest("evaluate", run), "audit": tasks.latest("audit", run)},
        has_held_out=bool(dataset and dataset.test),
    )


@router.post("/models/{run}/stop")
def stop(visit: Visiting, run: Run) -> Response:
    visit.services.tasks.stop()
    return go_to(f"/models/{run}")


@router.post("/models/{run}/{kind}")
def start(visit: Visiting, run: Run, kind: Literal["evaluate", "audit"]) -> Response:
    visit.services.tasks.start(kind, _adapter(visit, run).name)
    return go_to(f"/models/{run}#{kind}")


def _adapter(visit: Visit, run: str) -> pathlib.Path:
    for path in received_adapters(visit.hospital.site, visit.hospital.folder):
        if path.name == run:
            return path
    raise HTTPException(404)


def _results(visit: Visit, run: str) -> tuple[pathlib.Path, pathlib.Path]:
    ledger = visit.outbound.ledger
    return result_folder(ledger, "evaluations", run) / "comparison.json", result_folder(
        ledger, "audits", run
    ) / "audit.json"


def _written(path: pathlib.Path) -> datetime:
    return datetime.fromtimestamp(path.stat().st_mtime, UTC)
