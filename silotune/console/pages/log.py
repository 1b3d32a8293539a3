"""What left the site: the log, verified each time that it is shown."""

import json
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse

from silotune.console.guard import Visiting
from silotune.console.rendering import PageNumber, Paging, show
from silotune.deploy.activity import jobs_that_mention, purposes_of
from silotune.io.files import csv_text
from silotune.privacy.ledger import LedgerError
from silotune.privacy.outbound_log import Head, OutboundLog
from silotune.schema.evidence import Sent

router = APIRouter()

KINDS = {
    "trained": "An update to the model",
    "evaluated": "Scores",
    "enrolled": "The site's terms for a job",
    "received": "A receipt for the model",
    "refused": "A refusal",
    "failed": "Word that the site failed",
    "decision": "A decision (nothing left)",
    "assumption": "A new condition on the budget (nothing left)",
    "flood": "Only a fixed notice leaves from here on",
    "break": "A lost log was given up",
}
_ON_A_PAGE, _IN_A_CHUNK = 50, 1000
_COLUMNS = ("number", "at", "kind", "rule", "job", "run", "round", "bytes", "digest", "previous")

Search = Annotated[str, Query(max_length=200)]


@router.get("/log")
def log(visit: Visiting, q: Search = "", kind: Search = "", page: PageNumber = 1) -> Response:
    outbound, fault, total, newest = visit.outbound, None, 0, deque[bytes](maxlen=page * _ON_A_PAGE)
    try:
        end = outbound.end()
        for line in _matching(outbound, end, q, kind):
            newest.append(line)
            total += 1
    except LedgerError as error:
        end, fault, total = Head(), str(error), 0
        newest.clear()
    entries = [Sent.model_validate_json(line) for line in islice(reversed(newest), (page - 1) * _ON_A_PAGE, None)]
    values = {"entries": entries, "end": end, "fault": fault, "q": q, "kind": kind, "kinds": KINDS}
    purposes = purposes_of(outbound.ledger, {entry.job for entry in entries if entry.job})
    return show(visit, "log.html", paging=Paging(page, _ON_A_PAGE, total), purposes=purposes, **values)


@router.get("/log.csv")
def download(visit: Visiting, q: Search = "", kind: Search = "") -> Response:
    """The whole log is verified before the first row is sent."""
    end = visit.outbound.end()
    deque(visit.outbound.verified(end), maxlen=0)
    found = _matching(visit.outbound, end, q, kind)

    def chunks() -> Iterator[bytes]:
        # Without the mark, Excel reads the text in a local code page.
        yield csv_text([[*_COLUMNS, "purpose", "who", "via", "why"]]).encode("utf-8-sig")
        while entries := [Sent.model_validate_json(line) for line in islice(found, _IN_A_CHUNK)]:
            purposes = purposes_of(visit.outbound.ledger, {entry.job for entry in entries if entry.job})
            yield csv_text(_row(entry, purposes.get(entry.job or "", "")) for entry in entries).encode()

    headers = {"Content-Disposition": 'attachment; filename="silotune-log.csv"'}
    return StreamingResponse(chunks(), media_type="text/csv", headers=headers)


def _row(entry: Sent, purpose: str) -> list[object]:
    signed = [entry.signature.who, entry.signature.via, entry.signature.why] if entry.signature else [""] * 3
    return [*(getattr(entry, column) for column in _COLUMNS), purpose, *signed]


def _matching(outbound: OutboundLog, end: Head, words: str, kind: str) -> Iterator[bytes]:
    """Lines of this kind that hold the words, or whose job's claims do. For speed, no line is parsed."""
    wanted = json.dumps(words.strip(), ensure_ascii=False)[1:-1].casefold()
    jobs = {digest.encode() for digest in jobs_that_mention(outbound.ledger, words.strip())} if wanted else set()
    marker = f'"kind":{json.dumps(kind)}'.encode() if kind else b""
    for line in outbound.verified(end):
        if marker in line and (
            not wanted
            or line.partition(b'"job":"')[2][:64] in jobs
            or wanted in line.partition(b'"at":')[2].decode(errors="replace").casefold()
        ):
            yield line
