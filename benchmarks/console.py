"""How long the console's pages and `silotune site jobs` take at a site with years of history."""

import hashlib
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import meters
import torch

from silotune import Hospital
from silotune.console.accounts import Accounts
from silotune.console.store import Store
from silotune.data.demo.clinics import LABELS, write_clinics
from silotune.errors import RefusalError
from silotune.privacy.budget import lifetime_of, propose_schedule
from silotune.privacy.consent import require_consent
from silotune.privacy.ledger import Job, add_event, count_charges, spending
from silotune.privacy.outbound_log import Head, OutboundLog, adopt
from silotune.schema.evidence import Sent, Signature
from silotune.schema.job import Job as JobFile
from silotune.schema.spec import JobSpec

MODEL, PASSWORD = "sentence-transformers/all-MiniLM-L6-v2", "for the benchmark"
PURPOSES = ("Sort notes by urgency", "Find missed follow-up visits", "Flag notes that mention a fall")


def spec_of(number: int, epsilon: float) -> JobSpec:
    claims = {"purpose": f"{PURPOSES[number % 3]}, study {number + 1}", "requester": "Research office"}
    given = {"model": MODEL, "labels": list(LABELS), "sites": {"north": {"epsilon": epsilon}}}
    return JobFile.model_validate(given | claims | {"stages": {"adapter_share": 0.0}}).spec()


def write_history(site: Hospital, jobs: int, lines: int) -> None:
    """Each job has its own epsilon, an approval and all of its charges. Only the waits for the disk are left out."""
    outbound, head = OutboundLog.of(site.site, site.folder), Head()
    lifetime = lifetime_of(outbound.ledger, site.site, "patients")
    with outbound.ledger.transaction() as db, outbound.path.open("wb") as log:

        def write(**fields: object) -> None:
            nonlocal head
            entry = Sent.model_validate({"number": head.number + 1, "previous": head.hash} | fields)
            log.write(line := entry.model_dump_json(exclude_none=True).encode() + b"\n")
            adopt(db, entry, head := head.after(line))

        for number in range(jobs):
            spec, run = spec_of(number, 0.08 + 0.04 * number / jobs), hashlib.md5(b"%d" % number).hexdigest()
            began = datetime.now(UTC) - timedelta(days=jobs - number)
            stored, schedule = spec.model_dump_json(), propose_schedule(spec, site.site, lifetime, [], 0.0)
            job, at = Job(run, spec, "patients"), f"{began:%Y-%m-%d %H:%M:%S}"
            db.execute("INSERT INTO approvals VALUES (?, ?, 'used', ?, NULL)", (spec.digest, stored, at))
            db.execute("INSERT INTO runs (run, digest) VALUES (?, ?)", (run, spec.digest))
            db.execute(
                "INSERT INTO jobs VALUES (?, ?, ?, ?, 1e-5, NULL)", (run, stored, job.population, schedule.epsilon)
            )
            steps = [(kind, event) for kind, event in schedule.planned.items() for _ in range(event.steps)]
            for round_, (kind, event) in enumerate(steps, 1):
                add_event(db, job.population, run, round_, "dp-sgd", 1, event, kind)
            for kind, event in schedule.planned.items():
                row = (run, kind, event.sample_rate, event.noise_multiplier, event.steps)
                db.execute("INSERT INTO planned VALUES (?, ?, ?, ?, ?)", row)
            db.execute("UPDATE events SET at = ? WHERE run = ?", (at, run))
            about = {"at": began.isoformat(timespec="seconds"), "job": spec.digest, "charges": count_charges(db)}
            signature = Signature(who="officer", via="the console", why="The committee agreed.")
            write(kind="decision", rule="approved", signature=signature, **about)
            about |= {"run": run, "bytes": 4800, "digest": spec.digest, "spent": spending(db, run)}
            for line in range(lines // jobs - 1):
                write(kind=("trained", "evaluated")[line % 2], round=1 + line // 2 % spec.rounds, **about)


def make_site(folder: Path, jobs: int, lines: int) -> Hospital:
    folder.mkdir(parents=True, exist_ok=True)
    write_clinics(folder)
    columns = {"text": "{note}", "label": "triage"}
    site = Hospital.create(
        folder, "north", models=[MODEL], train=folder / "north.csv", size=500, unit="patient_id", columns=columns
    )
    write_history(site, jobs, lines)
    Accounts(Store(site.site, folder)).add("officer", "decide", PASSWORD)
    return site


def median_seconds(work: Callable[[], object]) -> float:
    return statistics.median(meters.seconds(work, torch.device("cpu")) for _ in range(5))


def measure(site: Hospital, jobs: int) -> dict[str, float]:
    silotune = [sys.executable, "-m", "silotune", "site"]
    listing = lambda: subprocess.run([*silotune, "jobs"], cwd=site.folder, check=True, capture_output=True)  # noqa: E731
    figures, waiting = {"site jobs": median_seconds(listing)}, spec_of(jobs, 2.0)
    with suppress(RefusalError):
        require_consent(OutboundLog.of(site.site, site.folder).ledger, "0" * 32, waiting, None, use=False)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    pages = {
        "Requests": "/",
        "One request": f"/requests/{waiting.digest}",
        "A record": f"/requests/{spec_of(0, 0.08).digest}/record/1",
        "Budget": "/budget",
        "What left": "/log",
        "What left, searched": "/log?q=follow-up",
        "Runs": "/runs",
        "Models": "/models",
        "The whole log as CSV": "/log.csv",
    }
    with subprocess.Popen(
        [*silotune, "console", "--listen", address], cwd=site.folder, stdout=subprocess.PIPE
    ) as server:
        try:
            assert server.stdout is not None
            url = server.stdout.readline().decode().split()[-1]
            client = httpx.Client(base_url=url, headers={"Origin": url.rstrip("/")}, trust_env=False, timeout=120)
            client.post("/sign-in", data={"name": "officer", "password": PASSWORD})
            for name, path in pages.items():
                figures[name] = median_seconds(lambda path=path: client.get(path).raise_for_status())  # type: ignore[misc]
        finally:
            server.terminate()
    return figures


def main() -> None:
    parser = meters.parser(__doc__, needs_data=False)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--lines", type=int, default=100_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        figures = measure(make_site(Path(scratch), arguments.jobs, arguments.lines), arguments.jobs)
    print(f"{meters.machine(torch.device('cpu'))}; {arguments.jobs:,} past jobs and {arguments.lines:,} lines of log")
    for name, seconds in figures.items():
        print(f"{name:24}{seconds:6.2f} s")
    meters.save(arguments.json, {"jobs": arguments.jobs, "lines": arguments.lines, "median_seconds": figures})


if __name__ == "__main__":
    main()
