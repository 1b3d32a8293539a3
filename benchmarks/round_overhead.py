"""A round's time other than training, on a plain SuperNode and under `silotune site start`; and a secure sum's cost.

A real SuperLink, gateway and SuperNodes run on loopback, with TLS and node keys; nginx must be installed. A reply
holds no training time, so that is taken from the same job in one process. A run's first round is left out, since it
also loads the model.
"""

import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import meters
import torch

from silotune.server_app.folder import RunFolder

sys.path.append(str(Path(__file__).parents[1]))
from tests import jobs
from tests.deploy.cluster import Cluster

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SITES, UNITS, TURNS = ("north", "south", "east"), 100, 2
POLICY = "populations.patients.epsilon=50.0"
JOB: dict[str, Any] = {"rounds": 4, "lora": {"rank": 8}, "training": {"local_steps": 4}}


def later_rounds(folder: Path) -> list[float]:
    rounds = RunFolder(folder).history()[1:]
    if any(site.dropped or not site.steps for each in rounds for site in each.sites.values()):
        raise SystemExit("A site missed a round, so these times are not those of training.")
    return [each.seconds for each in rounds]


def deployed(cluster: Cluster, names: tuple[str, ...], **server: bool) -> list[float]:
    federation = cluster.federation
    run = federation.submit(cluster.job(names, **JOB, server=server))
    federation.follow(run)
    return later_rounds(federation.run_folder(run))


def embedded(cluster: Cluster) -> list[float]:
    site = cluster.add_site("embedded", POLICY, patients=UNITS, admit=False)
    jobs.Federation([site.file]).run_job(cluster.job(["embedded"], **JOB), cluster.root / "run")
    return later_rounds(cluster.root / "run")


def measure(cluster: Cluster) -> dict[str, float]:
    for name in SITES:
        cluster.add_site(name, POLICY, patients=UNITS)
    cluster.exchange_cards()
    cluster.add_site("plain", POLICY, patients=UNITS)
    cluster.start_plain("plain")
    supernode = statistics.median(deployed(cluster, ("plain",)))
    cluster.stop("plain")
    cluster.start(SITES[0])
    site_start = statistics.median(deployed(cluster, SITES[:1]))
    training = statistics.median(embedded(cluster))

    for name in SITES[1:]:
        cluster.start(name)
    times: dict[bool, list[float]] = {False: [], True: []}
    for turn in range(TURNS):
        for masked in (False, True)[:: -1 if turn % 2 else 1]:
            times[masked] += deployed(cluster, SITES, secure_sum=masked)
    return {
        "training_s": training,
        "supernode_s": supernode - training,
        "site_start_s": site_start - training,
        "plain_sum_round_s": statistics.median(times[False]),
        "secure_sum_round_s": statistics.median(times[True]),
    }


def main() -> None:
    arguments = meters.parser(__doc__, needs_data=False).parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder), MODEL) as cluster:
        found = measure(cluster)
    machine = meters.machine(torch.device("cpu"))
    print(f"{machine}\nTraining takes {found['training_s']:.1f} s of a round. The rest of it takes")
    print(f"  on a plain SuperNode   {found['supernode_s']:5.1f} s")
    print(
        f"  under `site start`     {found['site_start_s']:5.1f} s, {found['site_start_s'] / found['supernode_s']:.0%}"
    )
    plain, secure = found["plain_sum_round_s"], found["secure_sum_round_s"]
    print(
        f"A round of three sites takes {plain:.1f} s, and {secure:.1f} s with a secure sum: {secure / plain - 1:+.1%}"
    )
    meters.save(arguments.json, {"machine": machine, **found})


if __name__ == "__main__":
    main()
