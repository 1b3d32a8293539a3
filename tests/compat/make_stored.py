"""Store runs, sites and a coordinator's folder with the release's code, and note what that code reads from them.

`python make_stored.py FOLDER` runs in the release's tree, so `silotune` and `tests` here are the release's, and this
file does not follow later renamings. Stored files hold absolute paths, so all the work is done in FOLDER/live. That is
copied to FOLDER/begun with every run interrupted, and to FOLDER/finished once the release has resumed them itself.
"""

import dataclasses
import json
import os
import shutil
import sys
import tomllib
from contextlib import chdir, suppress
from pathlib import Path
from unittest import mock

import torch

import silotune
from silotune.runtime.control import Control, FlowerRun, Node
from tests import jobs, tiny
from tests.split import rig

ROOT = Path(sys.argv[1])
LIVE = ROOT / "live"
TEXTS = ["severe chest pain today", "the patient is well and has a mild cough"]
UNSET = {"rounds": None, "training": None, "lora": None}


class Stop(silotune.Watcher):
    """Interrupts after the first round, or with `steps` in the middle of the second."""

    def __init__(self, steps=None):
        self.steps = steps

    def stepped(self, site):
        if self.steps:
            self.steps -= 1
            if not self.steps:
                raise KeyboardInterrupt

    def finished_round(self, result):
        if self.steps is None:
            raise KeyboardInterrupt


def folder_of(name):
    (LIVE / name).mkdir(parents=True)
    return LIVE / name


def dump(model):
    return model.model_dump(mode="json")


def predictions(predict, folder, **options):
    return [dataclasses.asdict(each) for each in predict(folder, TEXTS, max_new_tokens=4, **options)]


def site_view(folder):
    hospital = silotune.Hospital(folder)
    entries, head = hospital.log()
    return {
        "site": dump(hospital.site),
        "ledger": dump(hospital.ledger()),
        "log": [dump(entry) for entry in entries],
        "last_hash": head,
        "jobs": [request.model_dump(mode="json", exclude={"plan"}) for request in hospital.jobs()],
    }


def simulated_sites(run):
    return {site.name: site_view(site) for site in sorted((run / "sites").iterdir())}


def begin_runs(bert, llama):
    changes = {
        "dp-sgd": {
            "data": {"group": "fever"},
            "site": {"north": {"release": "noisy", "epsilon": 3.0}},
        },
        # Validation is not beside noisy scores, whose number would then depend on which round the noise makes the best.
        "minimal": UNSET | {"validation": "public.csv"},
        "no-privacy": {
            "lora": None,
            "training": None,
            "privacy": {"mechanism": "none", "epsilon": None},
            "server": {"optimizer": "adam"},
        },
        "secure-sum": {"sites": jobs.SITES, "rounds": 2, "strategy": "ffa-lora", "server": {"secure_sum": True}},
        "powerdp": {"rounds": 2, "strategy": "fedpower", "privacy": {"mechanism": "powerdp"}},
    }
    files = {name: jobs.write_job(folder_of(name), bert, patients=20, **each) for name, each in changes.items()}
    files["generation"] = jobs.write_generation_job(folder_of("generation"), llama, patients=20)
    for name, job in files.items():
        with suppress(KeyboardInterrupt):
            silotune.run(job, out=job.with_name("run"), watcher=Stop(7 if name == "dp-sgd" else None))
    return files


def finish_run(job):
    run = job.with_name("run")
    begun = json.loads((run / "summary.json").read_text())
    assert (begun["status"], begun["rounds"]) == ("interrupted", 1), begun
    return {
        "summary": dump(silotune.run(job, out=run, resume=True).summary),
        "sites": simulated_sites(run),
        "predictions": predictions(silotune.predict, run),
        "evaluation": dump(silotune.evaluate(run)),
    }


def begin_demo(bert):
    overrides = [f"model={bert}", "rounds=2", "training.local_steps=1", "training.max_length=8", "lora.layers=1"]
    with suppress(KeyboardInterrupt):
        silotune.demo(overrides=overrides, out=LIVE / "demo", watcher=Stop())
    return overrides


def begin_splits(llama):
    def stop(step, total, loss):
        if step == 2:
            raise KeyboardInterrupt

    files = {}
    for mode in ("none", "mixguard"):
        tables = {"defence": {"mode": mode}, "training": {"checkpoint_every": 2, "micro_batch_size": 6}}
        files[mode] = job = rig.write_job(LIVE / f"split-{mode}", llama, **tables)
        with suppress(KeyboardInterrupt):
            silotune.split_train(job, local=True, out=job.with_name("run"), on_step=stop)
    return files


def finish_split(job):
    run = job.with_name("run")
    assert json.loads((run / "summary.json").read_text())["status"] == "interrupted"
    return {
        "summary": dump(silotune.split_train(job, local=True, out=run, resume=True).summary),
        "predictions": predictions(silotune.predict, run),
        "split_predictions": predictions(silotune.split_predict, run, local=True),
        "evaluation": dump(silotune.evaluate(run, job.with_name("test.csv"))),
    }


class Deployment:
    """A coordinator and two hospitals. Only the SuperLink is left out: its runs are calls in this process."""

    def __init__(self, model):
        self.model, self.runs, self.stop_in_round = model, {}, None
        self.federation = silotune.Federation.create(LIVE / "coordinator", "localhost:8443")
        self.hospitals = {name: self.hospital(name) for name in jobs.SITES[:2]}
        cards = {name: tomllib.loads((LIVE / name / "card.toml").read_text()) for name in self.hospitals}
        for name, hospital in self.hospitals.items():
            with hospital.file.open("a") as file:
                file.writelines(f'{other} = "{card["roster_key"]}"\n' for other, card in cards.items() if other != name)
        nodes = [Node(number, name, True, "", b"") for number, name in enumerate(self.hospitals)]
        mock.patch.multiple(Control, nodes=lambda _: nodes, runs=lambda _: self.runs, start=self.start).start()

    def hospital(self, name):
        folder = folder_of(name)
        jobs.write_notes(folder / f"{name}.csv", 20)
        jobs.write_notes(folder / "held-out.csv", 10)
        return silotune.Hospital.create(
            folder,
            name,
            models=[self.model],
            train=folder / f"{name}.csv",
            test=folder / "held-out.csv",
            size=20,
            unit="patient",
            columns={"text": "{note}", "label": "triage"},
            invitation=self.federation.invitation,
            overrides=["policy.min_cohort=2", f"policy.evaluation={'noisy' if name == 'north' else 'none'}"],
        )

    def start(self, app, config):
        def tamper(request, reply):
            if request.metadata.group_id == self.stop_in_round:
                raise KeyboardInterrupt
            return reply

        server, outcome = self.federation.folder / "serverapp", "stopped"
        with chdir(server), mock.patch.dict(os.environ, SILOTUNE_RECORDS="records"), suppress(KeyboardInterrupt):
            jobs.Federation([each.file for each in self.hospitals.values()], tamper).run_job(**config)
            outcome = "completed"
        self.runs[len(self.runs) + 1] = FlowerRun(True, outcome, "")
        return len(self.runs)

    def ask(self, name, decide=None, **changes):
        job = jobs.write_remote_job(folder_of(f"jobs/{name}"), self.model, self.hospitals, **changes)
        digest = self.federation.ask(job).job
        for hospital in self.hospitals.values() if decide else ():
            decide(hospital, digest)
        return digest

    def begin(self):
        approve, secure = silotune.Hospital.approve, {"secure_sum": True}
        digests = {
            "done": self.ask("done", approve, rounds=1),
            "halted": self.ask("halted", approve, server=secure, training={"local_steps": 1}, lora=None),
            "approved": self.ask("approved", approve, rounds=1, seed=1, training=None, lora=None),
            "rejected": self.ask("rejected", silotune.Hospital.reject, seed=2),
            "waiting": self.ask("waiting", seed=3),
        }
        self.federation.submit(LIVE / "jobs/done/job.toml", name="done")
        self.hospitals["north"].backup(LIVE / "backup")
        self.stop_in_round = "2"
        self.federation.submit(LIVE / "jobs/halted/job.toml", name="halted")
        self.stop_in_round = None
        backup = shutil.copytree(LIVE / "backup", ROOT / "backup")
        record = self.federation.folder / "serverapp/records/north.json"
        silotune.Hospital.from_backup(backup, ROOT / "restored").restore(backup, record=record)
        return {
            "restored": site_view(ROOT / "restored"),
            "digests": digests,
            "sites": {name: site_view(LIVE / name) for name in self.hospitals},
            "runs": [dataclasses.asdict(run) for run in self.federation.status().runs],
            "summary": dump(self.federation.follow("done")),
            "predictions": predictions(silotune.predict, self.hospitals["north"].adapter()),
        }

    def finish(self):
        self.federation.resume("halted")
        self.federation.submit(LIVE / "jobs/approved/job.toml", name="approved")
        return {
            "summaries": {name: dump(self.federation.follow(name)) for name in ("halted", "approved")},
            "sites": {name: site_view(LIVE / name) for name in self.hospitals},
        }


def main():
    assert Path(silotune.__file__).is_relative_to(Path.cwd()), f"{silotune.__file__} is not the release's"
    bert, llama = (str(tiny.save_model(ROOT / family, family)) for family in ("bert", "llama"))
    runs, splits, demo, deployment = begin_runs(bert, llama), begin_splits(llama), begin_demo(bert), Deployment(bert)
    seen = {"texts": TEXTS, "deployment": deployment.begin()}
    shutil.copytree(LIVE, ROOT / "begun")

    seen["runs"] = {name: finish_run(job) for name, job in runs.items()}
    seen["splits"] = {mode: finish_split(job) for mode, job in splits.items()}
    summary = silotune.demo(overrides=demo, out=LIVE / "demo", resume=True).summary
    seen["demo"] = {"overrides": demo, "summary": dump(summary)}
    seen["deployment"]["later"] = deployment.finish()
    silotune.export(LIVE / "dp-sgd/run", LIVE / "adapter")
    LIVE.rename(ROOT / "finished")
    (ROOT / "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    torch.cpu._is_avx512_bf16_supported = torch.cpu._is_amx_tile_supported = lambda: False
    main()
