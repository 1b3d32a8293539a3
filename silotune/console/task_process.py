"""The process of one task. It reports only fixed words, since an error's own text may quote a record."""

import os
import sys
import threading

from silotune.api.hospital import Hospital
from silotune.console.store import Store
from silotune.console.tasks import PROGRESS
from silotune.console.trials import Trials, basis_of
from silotune.io.logs import trace
from silotune.progress import Watcher

_STAGES = {
    "Training 'local'": "Training a model on this site's records alone",
    "Training 'tuned'": "Tuning the joint model further on this site's records",
    "Scoring": "Scoring the four models on the held-out records",
    "memorization": "Prompting the model to recite records",
    "membership": "Trying to tell who took part",
    "epsilon": "Testing the stated epsilon",
}


class _Reporter(Watcher):
    def comparing(self, run: str) -> None:
        print(PROGRESS + _STAGES.get(run, f"Training {run}"), flush=True)


def run(kind: str, file: str, subject: str) -> None:
    hospital = Hospital(file)
    if kind == "trial":
        basis, trial = basis_of(hospital), hospital.jobs(subject)[0].trial
        if trial:
            Trials(Store(hospital.site, hospital.folder)).keep(subject, basis, trial)
    elif kind == "evaluate":
        hospital.evaluate(subject, watcher=_Reporter())
    else:
        hospital.audit(subject, watcher=_Reporter())


def _end_with_the_console() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_console, daemon=True).start()
    try:
        run(*sys.argv[1:])
    except Exception as error:
        sys.exit(f"ERROR: The console's task failed: {trace(error)}")
