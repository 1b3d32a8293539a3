"""Seeded faults at random points of `run`, `predict` and `export`:

    unshare --map-root-user --mount python -m tests.faults.trials --trials 500

Each command runs in a forked process, which is really killed, on a small file system, which is really filled. A trial
passes if it ends in the right result, or in one message that names the fault and whose advice leads to that result. It
fails on any traceback, and if a ledger forgets a charge.

The noise has a fixed key here, so the right result is that of the undisturbed run, bit for bit. The one exception is a
private round that was cut off after its charge: that is paid for, and the run is held to the charges instead.
"""

import argparse
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file

from silotune.cli.main import main as silotune
from silotune.privacy.ledger import Ledger
from silotune.privacy.stream import SecureStream
from silotune.strategies import powerdp
from tests import jobs, tiny

JOBS = {
    "plain": {"privacy": {"mechanism": "none"}, "server": {"optimizer": "adam"}, "validation": "public.csv"},
    "dp-sgd": {"keep_rounds": True},
    "shared-noise": {"sites": jobs.SITES, "privacy": {"mechanism": "shared-noise"}, "training": None, "stages": {}},
    "powerdp": {"strategy": "fedpower", "privacy": {"mechanism": "powerdp"}},
}
COMMANDS = ("run", "run", "predict", "export")
FAULTS = ("kill", "fill", "flip", "truncate")
DAMAGE = {"flip": ("bit", "bit", "byte", "zeros"), "truncate": ("cut", "cut", "tail", "delete")}
WEIGHTS = "adapter_model.safetensors"
DISK_BYTES, DISK_FILES, PAGE = 2**23, 200, 4096
_PATH_EVENTS = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "sqlite3.connect")


@dataclass(frozen=True)
class Ending:
    code: int
    errors: str
    points: list[str]
    """Each use of the small disk, in order."""

    @property
    def message(self):
        """The one error. Before it there may only be warnings."""
        lines = [line for line in self.errors.splitlines() if not line.startswith("Warning: ")]
        assert self.code in (1, 2), self
        assert len(lines) == 1, self
        assert lines[0].startswith("Error: "), self
        return lines[0]

    def __repr__(self):
        return f"exit {self.code}: {self.errors}"


class Bench:
    """The jobs and their undisturbed results, beside the small disk."""

    def __init__(self, root, disk, names):
        self.root, self.disk, self.run, self.paid = root, disk, disk / "run", root / "paid"
        self.points, self.expected = {}, {}
        model = str(tiny.save_model(root / "model", "bert"))
        for name in names:
            (root / name).mkdir()
            jobs.write_job(root / name, model, patients=12, compute={"precision": "fp32"}, **JOBS[name])
            self.clear()
            for command in ("run", "predict", "export", "merge"):
                # Once in this process, so that every fork finds the model loaded.
                self._warm(self.arguments(command, name))
                remove(self.output(command))
                self.paid.write_text("")
                ending = self.call(self.arguments(command, name))
                assert ending.code == 0, ending
                self.points[name, command], self.expected[name, command] = ending.points, self.result(command)
            self.expected[name, "paid"] = self.charged()
            shutil.copytree(self.run, root / name / "finished")
            shutil.copy(self.paid, root / name / "paid")

    def arguments(self, command, name):
        given = {
            "run": ["run", self.root / name / "job.toml"],
            "predict": ["predict", self.run, self.root / name / "public.csv"],
            "export": ["export", self.run],
            "merge": ["export", self.run, "--merged"],
        }
        return [*given[command], "--out", self.output(command)]

    def output(self, command):
        return self.disk / {"predict": "predictions.csv"}.get(command, command)

    def result(self, command):
        if command == "predict":
            return self.output(command).read_bytes()
        folder = self.run / "adapter" if command == "run" else self.output(command)
        assert subprocess.run(["sha256sum", "--quiet", "--strict", "-c", "SHA256SUMS"], cwd=folder).returncode == 0
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
        if command == "run":
            # The run's id differs.
            return {name: content if name == WEIGHTS else None for name, content in files.items()}
        return files

    def clear(self):
        for entry in self.disk.iterdir():
            remove(entry)
        self.paid.write_text("")

    def restore(self, name):
        shutil.copytree(self.root / name / "finished", self.run)
        shutil.copy(self.root / name / "paid", self.paid)

    def charged(self):
        """The steps in each ledger, having checked that none has fewer than were ever granted."""
        held, granted = {}, Counter()
        for path in self.run.rglob("*ledger.sqlite"):
            with Ledger(path).transaction() as db:
                query = "SELECT COALESCE(SUM(steps), 0) FROM events WHERE noise_multiplier IS NOT NULL"
                held[path.parent.name] = db.execute(query).fetchone()[0]
        for line in self.paid.read_text().splitlines():
            granted[line.split()[0]] += int(line.split()[1])
        assert all(held[name] >= steps for name, steps in granted.items()), f"lost a charge: {held}, {granted}"
        return held

    def call(self, arguments, at=None, act=None):
        """Run the command in a new process, and `act` just before its use of the disk numbered `at`."""
        errors, points = self.root / "errors", self.root / "points"
        points.write_text("")
        sys.stdout.flush()
        if not (child := os.fork()):
            code = 1
            try:
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
                os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
                signal.signal(signal.SIGINT, signal.default_int_handler)
                self._watch(os.open(points, os.O_WRONLY), at, act)
                sys.argv = ["silotune", *map(str, arguments)]
                silotune()
            except SystemExit as ended:
                code = ended.code
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stderr.flush()
                os._exit(code)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        ending = Ending(code, errors.read_text(errors="replace"), points.read_text().splitlines())
        assert "Traceback" not in ending.errors, ending
        return ending

    def _watch(self, points, at, act):
        seen, paid, charge = 0, os.open(self.paid, os.O_WRONLY | os.O_APPEND), Ledger.charge

        def hook(event, details):
            nonlocal seen
            if event in _PATH_EVENTS and str(self.disk) in (path := str(details[0])) and "filler" not in path:
                name = re.sub(r"^tmp.*|\d+|\?.*", "", Path(path).name)
                os.write(points, f"{event} {name} {sys._getframe(1).f_code.co_name}\n".encode())
                seen += 1
                if seen == at:
                    act()

        def witnessed(ledger, *given):
            steps = charge(ledger, *given)
            os.write(paid, f"{ledger.path.parent.name} {steps}\n".encode())
            return steps

        Ledger.charge = witnessed
        sys.addaudithook(hook)

    def _warm(self, arguments):
        sys.argv, output = ["silotune", *map(str, arguments)], sys.stdout
        with open(os.devnull, "w") as sys.stdout, suppress(SystemExit):  # noqa: PTH123
            silotune()
        sys.stdout = output

    def fill(self, pages=None, files=None):
        """Leave room for so many pages, or for so many files."""
        room, filler = os.statvfs(self.disk), self.disk / "filler"
        filler.mkdir()
        if files is not None:
            for number in range(room.f_ffree - 1 - files):
                (filler / str(number)).touch()
        else:
            with (filler / "0").open("wb") as file:
                os.posix_fallocate(file.fileno(), 0, (room.f_bavail - pages) * room.f_frsize)


class Trial:
    def __init__(self, bench, name, command, chance):
        self.bench, self.name, self.chance, self.story = bench, name, chance, []
        self.command = chance.choice(["export", "merge"]) if command == "export" else command
        self.arguments = bench.arguments(self.command, name)
        self.cut_off = 0
        bench.clear()
        if command != "run":
            bench.restore(name)

    def point(self):
        """Half of the time every kind of use is as likely, or most points would be the ledger's."""
        points = self.bench.points[self.name, self.command]
        if self.chance.random() < 0.5:
            kind = self.chance.choice(sorted({*points}))
            at = self.chance.choice([at for at, point in enumerate(points) if point == kind])
        else:
            at = self.chance.randrange(len(points))
        self.story.append(f"at {at + 1} ({points[at]})")
        return at + 1

    def stop(self, arguments):
        """SIGALRM has no handler, so it ends the process as SIGKILL does, and may come in the middle of a commit."""
        how = self.chance.choice([signal.SIGKILL] * 3 + [signal.SIGALRM] * 3 + [signal.SIGINT, signal.SIGTERM])
        delay = 10 ** self.chance.uniform(-4.5, -2)
        self.story.append(how.name)

        def act():
            signal.setitimer(signal.ITIMER_REAL, delay) if how == signal.SIGALRM else os.kill(os.getpid(), how)

        ending = self.bench.call(arguments, self.point(), act)
        if ending.code in (1, 2):
            assert "Interrupted" in ending.message, ending
        self.cut_off += 1
        return ending

    def kill(self):
        self.stop(self.arguments)
        if self.command == "run" and self.chance.random() < 0.3:
            self.stop(self.again())
        self.finish()
        return "right after a retry"

    def fill(self):
        chance, bench = self.chance, self.bench
        pages = chance.choice([0, 0, chance.randrange(8), chance.randrange(40), chance.randrange(120)])
        room = {"pages": pages} if chance.random() < 0.8 else {"files": chance.randrange(3)}
        self.story.append(f"leaving {room}")
        ending = bench.call(self.arguments, self.point(), lambda: bench.fill(**room))
        if ending.code == 0:
            self.judge()
            return "right"
        self.assert_full(ending)
        if self.command == "run":
            # Trying again on the full disk must not cost another round.
            if (retry := bench.call(self.again())).code:
                self.assert_full(retry)
        else:
            assert {entry.name for entry in bench.disk.iterdir()} == {"run", "filler"}, "left a partial result"
        remove(bench.disk / "filler")
        self.cut_off += 1
        self.finish()
        return "one message, then right"

    def assert_full(self, ending):
        assert ending.code == 1, ending
        assert re.search(f"{self.bench.disk}.*No space left on device", ending.message), ending
        assert "restore" not in ending.message.lower(), ending

    def damage(self, fault):
        chance, bench = self.chance, self.bench
        if self.command == "run" and chance.random() < 0.6:
            while not (bench.run / "run.json").exists():
                bench.clear()
                self.stop(self.arguments)
        elif self.command == "run":
            bench.restore(self.name)
        files = sorted(file for file in bench.run.rglob("*") if file.is_file() and file.stat().st_size)
        if self.command != "run" and chance.random() < 0.85:
            files = [file for file in files if file.parent.name == "adapter"]
        # Each kind of file is as likely, however many sites have one.
        kind = chance.choice(sorted({re.sub(r"\d", "", file.name) for file in files}))
        file = chance.choice([file for file in files if re.sub(r"\d", "", file.name) == kind])
        how = chance.choice(DAMAGE[fault])
        self.story.append(f"{how} in {file.relative_to(bench.run)}")
        copy = shutil.copytree(bench.run, bench.root / "copy")
        try:
            spoil(file, how, chance)
            ending = bench.call(self.again())
            if ending.code == 0:
                if self.command != "run":
                    # It had no need of the file, and the judge may have.
                    shutil.copy(copy / file.relative_to(bench.run), file)
                self.judge()
                return "right"
            # Which of a file and its checksum has changed, or of a ledger and its journal, nothing can tell.
            blamed = {"SHA256SUMS": str(file.parent), "ledger.sqlite-journal": "ledger", WEIGHTS: str(bench.run)}
            assert blamed.get(file.name.removeprefix("server-"), str(file)) in ending.message, ending
            if self.command != "run":
                assert not bench.output(self.command).exists(), "left a partial result"
            if "--resume" in ending.message:
                assert (repaired := bench.call([*bench.arguments("run", self.name), "--resume"])).code == 0, repaired
            else:
                assert "Restore" in ending.message, ending
                shutil.copytree(copy, bench.run, dirs_exist_ok=True)
            self.finish()
            return "one message, then right"
        finally:
            remove(copy)

    def again(self):
        """As a user would, who sees whether there is a folder to resume. Before run.json, either way must work."""
        run = self.bench.run
        if self.command != "run" or not (run / "checkpoints").exists():
            return self.arguments
        resume = (run / "run.json").exists() or (run / "metrics.jsonl").exists() or self.chance.random() < 0.5
        return [*self.arguments, "--resume"] if resume else self.arguments

    def finish(self):
        """An output that is there must be whole, and one that is not must not be in the way."""
        if self.command == "run" or not self.bench.output(self.command).exists():
            assert (ending := self.bench.call(self.again())).code == 0, ending
        self.judge()

    def judge(self):
        bench, expected = self.bench, self.bench.expected[self.name, self.command]
        found, charged = bench.result(self.command), bench.charged()
        # A trusted server has nothing to release in a round that the sites can no longer pay for.
        planned = bench.expected[self.name, "paid"]
        assert all(steps == planned[at] or (at == "run" and steps < planned[at]) for at, steps in charged.items()), (
            charged
        )
        if self.command != "run":
            assert found == expected, "another result"
            return
        summary = json.loads((bench.run / "summary.json").read_text())
        rounds = [json.loads(line) for line in (bench.run / "metrics.jsonl").read_text().splitlines()]
        assert (summary["status"], len(rounds), found.keys()) == ("completed", summary["rounds"], expected.keys())
        assert (bench.run / "report.html").read_text().rstrip().endswith("</html>")
        whole = json.loads((bench.root / self.name / "finished/summary.json").read_text())
        for name, site in summary["sites"].items():
            assert site["privacy"] == whole["sites"][name]["privacy"], "another guarantee"
        if found != expected:
            lost = max(1 - site["steps"] / whole["sites"][name]["steps"] for name, site in summary["sites"].items())
            assert any(charged.values()), "another result, with no charge to excuse it"
            assert 0 < round(lost * whole["rounds"]) <= self.cut_off, (
                f"another result, from {1 - lost:.0%} of the steps"
            )
            assert all(np.isfinite(value).all() for value in load_file(bench.run / "adapter" / WEIGHTS).values())
            self.story.append("PAID")


def spoil(file, how, chance):
    content = bytearray(file.read_bytes())
    # Most of a ledger is unused, and holds zeros.
    at = chance.choice([at for at, byte in enumerate(content) if byte] or [0])
    if how in ("bit", "byte"):
        content[at] ^= 1 << chance.randrange(8) if how == "bit" else chance.randrange(1, 256)
    elif how == "zeros":
        start = at - at % 512
        content[start : start + 512] = bytes(len(content[start : start + 512]))
    elif how == "tail":
        content[-8192:] = bytes(len(content[-8192:]))
    elif how == "cut":
        del content[chance.choice([0, at, at, at - at % PAGE]) :]
    file.unlink() if how == "delete" else file.write_bytes(content)


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


@contextmanager
def small_disk(path):
    path.mkdir()
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES},nr_inodes={DISK_FILES}", "tmpfs", path], check=True
    )
    try:
        yield path
    finally:
        subprocess.run(["umount", path], check=True)


def fix_the_noise():
    SecureStream.__init__.__defaults__ = (bytes(32),)
    # PowerDP deals its draws to the tensors in the order in which they come, and a checkpoint does not keep that.
    mean = powerdp.clipped_mean
    powerdp.clipped_mean = lambda weights, *others: mean(dict(sorted(weights.items())), *others)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--only", type=int, nargs="+", help="run just these trials; a trial's number is its seed")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    options = parser.parse_args()
    # A fork cannot use its parent's threads or GPU.
    os.environ.update(CUDA_VISIBLE_DEVICES="", TOKENIZERS_PARALLELISM="false", HF_HUB_OFFLINE="1")
    torch.set_num_threads(1)
    fix_the_noise()
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as root, small_disk(Path(root, "disk")) as disk:
        bench = Bench(Path(root), disk, options.jobs)
        for number in options.only or range(options.trials):
            chance = random.Random(number)
            command, fault = COMMANDS[number // len(FAULTS) % len(COMMANDS)], FAULTS[number % len(FAULTS)]
            trial = Trial(bench, chance.choice(options.jobs), command, chance)
            try:
                outcome = trial.damage(fault) if fault in DAMAGE else getattr(trial, fault)()
                outcome += ", less a round that was paid for" * ("PAID" in trial.story)
            except Exception:
                outcome = "FAILED"
                traceback.print_exc(file=sys.stdout)
            print(f"{number}: {trial.name} {trial.command}, {fault}, {' '.join(trial.story)}: {outcome}", flush=True)
            outcomes[command, fault, outcome] += 1
    for (command, fault, outcome), count in sorted(outcomes.items()):
        print(f"{command:8} {fault:9} {count:4}  {outcome}")
    failed = sum(count for key, count in outcomes.items() if key[2] == "FAILED")
    print(f"{outcomes.total() - failed} of {outcomes.total()} trials passed.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
