"""Five real sites that permit shared noise, and an auditor who holds their keys and so can take the masks off."""

import json

import numpy as np

from silotune import Hospital, load_job
from silotune.privacy.keys import make_roster_key, roster_key
from silotune.privacy.plan import GRID
from silotune.privacy.secure_sum import Masks, public_key
from silotune.protocol import wire
from silotune.schema.messages import Attempt, Request
from silotune.schema.run import Summary
from tests import jobs
from tests.client_app.operator import Operator

NAMES = ("north", "south", "east", "west", "harbour")
CENTRE_ROUND, HEAD_ROUND, ADAPTER_ROUND = 1, 2, 7
JOB = {
    "rounds": 9,
    "training": {"local_steps": None},
    "stages": {"adapter_share": 0.5},
    "privacy": {"mechanism": "shared-noise"},
    "sites": {name: {"epsilon": 2.0} for name in NAMES},
}
SITE = {"policy": {"mechanisms": ["dp-sgd", "shared-noise"]}, "populations": {"ward": {"dishonest_sites": 1}}}


def changed(changes):
    job = jobs.merged(JOB, changes)
    return job | {"training": JOB["training"] | job["training"]}


class Sharing:
    def __init__(self, folder, model, **site):
        self.folder, self.model = folder, model
        self.roster = {name: public_key(make_roster_key(folder / name / "keys")) for name in NAMES}
        changes = jobs.merged(SITE | {"roster": self.roster}, site)
        self.files = [jobs.write_hospital(folder / name, name, model, **changes) for name in NAMES]
        self.north = Operator(folder / "north", model)

    @property
    def hospital(self):
        return Hospital(self.files[0])

    def spec(self, job):
        return load_job(jobs.write_remote_job(self.folder, self.model, NAMES, **changed(job))).spec()

    def ask(self, round_=ADAPTER_ROUND, number=1, cohort=NAMES, job=None, **options):
        self.cohort = cohort if isinstance(cohort, dict) else {name: self.roster[name] for name in cohort}
        attempt = Attempt(number=number, cohort=self.cohort)
        return self.north.send("train", job=changed(job or {}), round=round_, attempt=attempt, **options)

    @property
    def label(self):
        return self.hospital.log()[0][-1].label

    def unmasked(self):
        """North's latest vector, in deviations of a share."""
        sent = self.north.tensors["release"]
        masks = Masks("north", roster_key(self.folder / "north/keys"), self.cohort, self.label)
        *points, check = (sent - masks.hide_whole(np.zeros(len(sent), np.int64))).view(np.int64)
        assert check == 1
        return np.array(points) / GRID

    def play(self, out="run", tamper=lambda site, request, reply: reply, resume=False, **changes):
        def by_name(message, reply):
            return tamper(NAMES[message.metadata.dst_node_id - 2], wire.body(message.content, Request), reply)

        self.grid = jobs.Federation(self.files, by_name)
        job = jobs.write_remote_job(self.folder, self.model, NAMES, **changed(changes))
        self.grid.run_job(job, self.folder / out, resume=resume)
        self.rounds = [json.loads(line) for line in (self.folder / out / "metrics.jsonl").read_text().splitlines()]
        return Summary.model_validate_json((self.folder / out / "summary.json").read_bytes())
