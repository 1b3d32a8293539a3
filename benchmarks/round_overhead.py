"""A round's time other than a site's own work, on a plain SuperNode and under `silotune site start`.

A real SuperLink, gateway and sites run on loopback, with TLS and node keys; nginx must be installed. A reply holds no
working time, so one site's share of the same round in one process is taken for that. Real sites work side by side;
where they have to share cores here, their waiting counts as overhead. The work is kept small, so that little is
subtracted. A run's first round is left out where it alone loads the model.
"""

import io
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import meters
import torch

from silotune.client_app.dataset import keeping_data
from silotune.errors import InputError
from silotune.privacy.stages import stage_at, stage_plans
from silotune.schema.run import Round
from silotune.server_app.folder import RunFolder
from silotune.server_app.jobs import load_job

sys.path.append(str(Path(__file__).parents[1]))
from tests import jobs
from tests.deploy.cluster import NGINX, Cluster, until

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SITES, UNITS, ADAPTER_SHARE = ("north", "south", "east"), 40, 0.5
POLICY = (
    "populations.patients.epsilon=200.0",
    "populations.patients.dishonest_sites=1",
    'policy.mechanisms=["dp-sgd", "shared-noise"]',
    "policy.evaluation=noisy",
)
LOCAL_STEPS: dict[str, Any] = {"rounds": 6, "lora": {"rank": 8}, "training": {"local_steps": 1, "batch_size": 4}}
SHARED_NOISE: dict[str, Any] = {
    "rounds": 21,
    "lora": {"rank": 8},
    "training": None,
    "privacy": {"mechanism": "shared-noise"},
    "stages": {"adapter_share": ADAPTER_SHARE},
}
# These rounds are the benchmark's slowest part, and each of them loads the model, so the first one counts too.
PLAIN_ROUNDS = 3


def local_steps(secure_sum: bool) -> dict[str, Any]:
    """One round more than is measured, since a job's last round is always scored."""
    return LOCAL_STEPS | {
        "rounds": LOCAL_STEPS["rounds"] + 1,
        "server": {"secure_sum": secure_sum, "evaluate_every": 0},
    }


def deployed(cluster: Cluster, job: Path, count: int) -> list[Round]:
    """The first rounds. The run is stopped there, since its scores and its delivery are not measured."""
    federation = cluster.federation
    run = federation.submit(job)
    while len(cluster.rounds(run)) < count:
        # Reading a file costs the SuperLink nothing, as following the run would.
        summary = federation.run_folder(run) / "summary.json"
        if until(summary.exists) and '"status": "failed"' in summary.read_text():
            federation.follow(run)
        time.sleep(0.5)
    with suppress(InputError):  # It has finished by itself.
        federation.stop(run)
    rounds = RunFolder(federation.run_folder(run)).history()[:count]
    if any(site.dropped or not site.steps for each in rounds for site in each.sites.values()):
        raise SystemExit("A site missed a round, so these times are not those of training.")
    return rounds


def embedded(cluster: Cluster, job: Path) -> list[Round]:
    out = Path(tempfile.mkdtemp(dir=cluster.root))
    with keeping_data(), redirect_stdout(io.StringIO()):
        jobs.Federation([cluster.sites[name].file for name in load_job(job).spec().budgets]).run_job(job, out)
    return RunFolder(out).history()


def median(rounds: list[Round]) -> float:
    return statistics.median(each.seconds for each in rounds)


def by_kind(job: Path, rounds: list[Round]) -> dict[str, float]:
    """A round with scores has a second exchange. A stage's first round fills a cache, and is left out."""
    plans, kinds = stage_plans(load_job(job).spec(), ADAPTER_SHARE), defaultdict(list)
    for each in rounds:
        stage, done = stage_at(plans, each.round)
        if done:
            kinds["scored" if any(site.metrics for site in each.sites.values()) else stage].append(each)
    return {kind: median(found) for kind, found in kinds.items()}


def measure(cluster: Cluster) -> dict[str, dict[str, float]]:
    """For each case, the whole round and one site's work in it."""
    for name in SITES:
        cluster.add_site(name, *POLICY, patients=UNITS)
    cluster.exchange_cards()
    count, found = LOCAL_STEPS["rounds"], {}
    work = median(embedded(cluster, cluster.job(SITES[:1], **local_steps(False)))[1:count])
    job, shared_count = cluster.job(SITES, **SHARED_NOISE), SHARED_NOISE["rounds"] - 1
    shared_work = by_kind(job, embedded(cluster, job)[:shared_count])

    cluster.add_site("plain", *POLICY[:-1], patients=UNITS)
    cluster.start_plain("plain")
    found["supernode"] = median(deployed(cluster, cluster.job(["plain"], **local_steps(False)), PLAIN_ROUNDS)), work
    cluster.stop("plain")

    for name in SITES:
        cluster.start(name)
    until(lambda: all("is ready" in cluster.log(name) for name in SITES))
    for case, names in (("one_site", SITES[:1]), ("plain_sum", SITES), ("secure_sum", SITES)):
        job = cluster.job(names, **local_steps(case == "secure_sum"))
        found[case] = median(deployed(cluster, job, count)[1:]), work
    job = cluster.job(SITES, **SHARED_NOISE)
    for kind, seconds in by_kind(job, deployed(cluster, job, shared_count)).items():
        found[f"shared_noise_{kind}"] = seconds, shared_work[kind] / len(SITES)
    return {case: {"round_s": whole, "work_s": own, "overhead_s": whole - own} for case, (whole, own) in found.items()}


def main() -> None:
    arguments = meters.parser(__doc__, needs_data=False).parse_args()
    if not NGINX:
        raise SystemExit("This benchmark starts the real gateway. Install nginx.")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder), MODEL) as cluster:
        cases = measure(cluster)
    machine = meters.machine(torch.device("cpu"))
    print(f"{machine}\nThe first case is a plain SuperNode. From the third on, there are {len(SITES)} sites.")
    print(f"{'':24}{'round s':>9}{'work s':>9}{'overhead s':>12}{'of plain':>10}")
    for case, found in cases.items():
        share = found["overhead_s"] / cases["supernode"]["overhead_s"]
        print(f"{case:24}{found['round_s']:9.2f}{found['work_s']:9.2f}{found['overhead_s']:12.2f}{share:10.1%}")
    meters.save(arguments.json, {"machine": machine, "cases": cases})


if __name__ == "__main__":
    main()
