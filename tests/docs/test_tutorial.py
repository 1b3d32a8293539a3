"""The tutorial, typed into a real shell, and then the other pages' commands in the federation that it makes."""

import csv
import json
import os
import random
import shlex
import shutil
import subprocess
from contextlib import suppress

import psutil
import pytest

from silotune import Hospital
from tests import jobs
from tests.console.rig import PASSWORD, Person, approve_at
from tests.data import fhir
from tests.deploy.cluster import BIN, NGINX, free_port, until
from tests.docs.pages import MODEL, ROOT, blocks, commands

pytestmark = [pytest.mark.docs, pytest.mark.skipif(NGINX is None, reason="no nginx")]


def write_export(folder, name):
    chance, notes, conditions = random.Random(name), [], []
    for number in range(1200):
        ill, patient = chance.random() < 0.3, f"Patient/{name}{number}"
        words = chance.choices(jobs.SIGNS["urgent" if ill else "routine"], k=4) + chance.choices(jobs.FILLER, k=4)
        notes.append(fhir.note(number, patient, fhir.attachment(" ".join(words))))
        conditions.append(fhir.condition(number, patient, "44054006" if ill else "38341003", number))
    fhir.write(folder / f"{name}-held-out.ndjson", notes[1000:])
    fhir.write(folder / name / "DocumentReference.ndjson", notes[:1000])
    fhir.write(folder / name / "Condition.ndjson", conditions)


class Shell:
    """One bash for all the steps. Any command that fails ends it."""

    def __init__(self, folder):
        self._folder, self._steps = folder, 0
        environment = os.environ | {
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
        }
        with (folder / "shell.log").open("wb") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            self.process = subprocess.Popen(["bash", "-e"], cwd=folder, env=environment, text=True, **streams)

    def type(self, lines, answers=""):
        """`answers` is what a person would type at the prompts."""
        self._steps += 1
        done = self._folder / f"step-{self._steps}"
        self.process.stdin.write(f"{{\n{lines}\n}} <<< {shlex.quote(answers)}\ntouch {done}\n")
        self.process.stdin.flush()
        until(lambda: done.exists() or self.process.poll() is not None, timeout=1500)
        assert done.exists(), f"{lines}\n{(self._folder / 'shell.log').read_text()[-3000:]}"

    def close(self):
        started = psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []
        for each in (self.process, *started):
            with suppress(psutil.Error):
                each.kill()
        self.process.wait()


def test_from_fhir_notes_to_a_calibrated_model_at_three_real_sites(tmp_path, model_of):
    for name in jobs.SITES:
        write_export(tmp_path / "exports", name)
    first, address = free_port(), f"127.0.0.1:{free_port()}"
    changes = {
        MODEL: model_of("bert"),
        "127.0.0.1:8443": f"{address} --control-port {free_port()}",
        "port=8470": f"port={first}",
        # Unlike a real shell, this one does not end the programs that it started if a step fails.
        " &\n": " & trap 'kill $(jobs -p)' EXIT\n",
    }

    def here(text):
        for old, new in changes.items():
            text = text.replace(old, new)
        return text

    *setting_up, submit, fetch, use = map(here, blocks("tutorial.md", "sh"))
    (tmp_path / "job.toml").write_text(here(blocks("tutorial.md", "toml")[0]))
    shell = Shell(tmp_path)
    try:
        for block in setting_up:
            # Python reads ahead, so each prompt gets a line of its own.
            shell.type(block.replace("silotune site account", f"echo {shlex.quote(PASSWORD)} | silotune site account"))
        shell.type(submit)
        for number, name in enumerate(jobs.SITES, 1):
            until(Hospital(tmp_path / name).is_running)
            until(lambda: (tmp_path / "shell.log").read_text().count("The console of") == 3)
            approve_at(Person(f"http://127.0.0.1:{first + number}"), PASSWORD)
        shell.type(fetch)
        shell.type(use)
        check_the_model(tmp_path)
        run_the_other_pages(shell, tmp_path)
        started = psutil.Process(shell.process.pid).children(recursive=True)
        shell.type("kill $(jobs -p); wait; trap - EXIT")
        assert psutil.wait_procs(started, 30)[1] == []
    finally:
        shell.close()


def check_the_model(folder):
    assert 0 < json.loads((folder / "results/adapter/calibration.json").read_text())["thresholds"]["yes"] < 1
    with (folder / "risks.csv").open(encoding="utf-8-sig") as file:
        risks = list(csv.DictReader(file))
    column = next(name for name in risks[0] if "yes" in name)
    assert (len(risks), risks[0]["subject.reference"]) == (200, "Patient/north1000")
    assert 0.2 < sum(float(row[column]) for row in risks) / 200 < 0.4


def run_the_other_pages(shell, folder):
    """Those that make or start something have their like in the tutorial."""
    site = Hospital(folder / "north")
    values = {
        "DIGEST": site.jobs(brief=True)[0].digest,
        "state/adapters/RUN": site.adapter(),
        "adapter": site.adapter(),
    }
    rows = [
        ["text", "outcome"],
        *(
            [" ".join(words), label]
            for label, words in (("no", jobs.SIGNS["routine"]), ("yes", jobs.SIGNS["urgent"]))
            for _ in range(20)
        ),
    ]
    with (site.folder / "local.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    for name in jobs.SITES:
        file = folder / name / "site.toml"
        file.write_text(file.read_text().replace('approval = "manual"', 'approval = "automatic"'))
    shutil.copy(folder / "job.toml", folder / "federation")
    (folder / "federation/job.toml").write_text(
        "seed = 1\nrounds = 2\n" + (folder / "job.toml").read_text().replace("[calibration]\nsensitivity = 0.9", "")
    )
    done_above = (
        ["site", "init"],
        ["site", "start"],
        ["site", "console"],
        ["site", "account"],
        ["federation", "init"],
        ["federation", "admit"],
    )
    for page in ("deployment.md", "stats.md", "calibration.md", "audits.md", "site.md"):
        for words in commands(page):
            at_site = words[0] == "site" or "site.toml" in words or "state/adapters/RUN" in words
            if (at_site or words[0] == "federation") and words[:2] not in done_above:
                typed = shlex.join(str(values.get(word, word)) for word in words)
                shell.type(f"(cd {'north' if at_site else 'federation'} && silotune {typed})")
