"""A site knows before it agrees, and `plan` says whether a job is worth its budget."""

import pytest

import silotune
from silotune.privacy.ledger import Ledger
from silotune.protocol.records import Records
from silotune.server_app.asking import ask
from tests import jobs

MANUAL = {"approval": "manual"}


def asked(folder, model, site=None, rows=None, **job):
    """A site to which a job was put, and the replies that it gave."""
    file = jobs.write_hospital(folder / "north", "north", model, **jobs.merged({"policy": MANUAL}, site or {}))
    if rows:
        file.with_name("notes.csv").write_text("patient,note,triage\n" + rows)
    with jobs.federation([file]) as grid:
        answers = ask(grid, silotune.load_job(jobs.write_remote_job(folder, model, ["north"], **job)).spec(), Records())
    return file, answers, [str(reply.content) for reply in grid.replies]


Y_OR_N = "".join(f"p{n},the note,{'YN'[n % 2]}\n" for n in range(50))


def test_a_site_whose_labels_are_spelt_otherwise_is_told_so_and_is_not_charged(tmp_path, model_of, command):
    file, answers, _ = asked(tmp_path, model_of("bert"), rows=Y_OR_N, labels=["no", "yes"])
    assert answers.undecided == ["north"]
    _, listed, _ = command("site", "jobs", "--site", file)
    assert "0 of 50 are usable" in listed
    assert 'map = { "triage" = { "Y" = "yes", "N" = "no" } }' in listed
    code, _, error = command("site", "approve", answers.job, "--site", file)
    assert (code, "Only 0 of the 50 rows are usable" in error) == (2, True)
    with jobs.federation([file]) as grid, pytest.raises(silotune.RunError, match="waiting for approval"):
        grid.run_job(tmp_path / "job.toml", tmp_path / "run", set="server.timeout=1")
    assert not Ledger(file.with_name("ledger.sqlite")).populations()
    file.write_text(file.read_text() + 'map = { triage = { Y = "yes", N = "no" } }\n')
    assert command("site", "approve", answers.job, "--site", file)[0] == 0


@pytest.mark.parametrize(
    ("changes", "concern"),
    [
        ({"site": {"datasets": {"default": {"size": 500}}}}, "noise would be set for 500 units, and there are 40"),
        ({"sites": {"north": {"epsilon": 7.0}}}, "of what is left of the lifetime budget"),
        ({"rows": "".join(f"p{n},the note,urgent\n" for n in range(50))}, "Too few of the job's labels"),
        ({"site": {"datasets": {"default": {"label": "verdict"}}}}, "has no column 'verdict'"),
        ({"lora": {"target_modules": ["nothing"]}}, "The job does not run here"),
    ],
)
def test_what_needs_a_confirmation(tmp_path, model_of, changes, concern):
    file, answers, _ = asked(tmp_path, model_of("bert"), **changes)
    hospital = silotune.Hospital(file)
    with pytest.raises(silotune.InputError, match=concern):
        hospital.approve(answers.job, confirm=lambda request: False)
    assert hospital.jobs()[0].state == "waiting"
    hospital.approve(answers.job, confirm=True)
    assert hospital.jobs()[0].state == "approved"


def test_the_officer_is_told_what_a_joined_label_means_and_it_is_counted_for_the_it_staff(tmp_path, model_of, command):
    (tmp_path / "codes.csv").write_text("mrn,code\np0,E11\np1,E11\np2,I10\n")
    join = {"file": str(tmp_path / "codes.csv"), "on": "mrn", "filter": {"code": ["E11"], "mrn": ["p0", "p1"]}}
    site = {"datasets": {"default": {"train": "a.csv", "test": None, "label": "joined", "unit": "mrn", "join": join}}}
    (tmp_path / "north").mkdir()
    (tmp_path / "north/a.csv").write_text("mrn,note\n" + "".join(f"p{n},the note\n" for n in range(50)))
    file, _, _ = asked(tmp_path, model_of("bert"), site, labels=["no", "yes"])
    (request,) = silotune.Hospital(file).jobs()
    assert request.plan["Data set"].endswith("codes.csv has a row with code 'E11' and a listed mrn for the same mrn.")
    assert request.plan["Guarantee"].endswith("for each patient (as named by mrn)")
    assert f"2 rows have a match in {join['file']}, and 48 have none." in command("site", "check", "--site", file)[1]
    (tmp_path / "codes.csv").unlink()
    assert f"In `join`: {join['file']} does not exist" in command("site", "check", "--site", file)[1]


def test_a_sound_job_needs_none_and_the_trial_leaves_no_trace(tmp_path, model_of):
    file, answers, _ = asked(tmp_path, model_of("bert"), training={"max_length": 8})
    hospital = silotune.Hospital(file)
    log = hospital.log()
    (request,) = hospital.jobs()
    assert (request.trial.usable_rows, request.trial.units, request.concerns) == (60, 40, [])
    assert "of the texts are cut at 8 tokens" in request.trial.findings["Cut"]
    assert "fits the" in request.trial.findings["Device"]
    assert hospital.log() == log
    hospital.approve(answers.job)
    assert [entry.kind for entry in hospital.log()[0][len(log[0]) :]] == ["decision"]


def test_automatic_approval_does_not_depend_on_the_data(tmp_path, model_of):
    site = {"policy": {"approve_up_to": 2.0}}
    (tmp_path / "a").mkdir(), (tmp_path / "b").mkdir()
    _, answers, sound = asked(tmp_path / "a", model_of("bert"), site)
    assert answers.accepted
    assert asked(tmp_path / "b", model_of("bert"), site, Y_OR_N)[2] == sound


def test_plan_weighs_the_noise_against_the_declared_sizes_alone(tmp_path, model_of):
    def planned(size, patients):
        changes = {"site": {name: {"size": size} for name in jobs.SITES[:2]}, "rounds": None, "training": None}
        return silotune.plan(jobs.write_job(tmp_path, model_of("bert"), patients=patients, **changes))

    few, same, many = planned(40, 40), planned(40, 60), planned(4000, 40)
    assert few.prospects.noise_over_signal == same.prospects.noise_over_signal
    assert "too few patients for this budget" in few.warnings[-1]
    assert not [warning for warning in many.warnings if "too few" in warning]
    head = few.sites["north"].events[1]
    weights = 2 * (32 + 1)
    expected = weights**0.5 * head.noise_multiplier * 2**0.5 / (80 * head.steps**0.5)
    assert few.prospects.noise_over_signal == pytest.approx(expected)
    assert few.prospects.units_needed == pytest.approx(800 * expected, abs=1)
    assert many.prospects.seconds_to_read > 5 * few.prospects.seconds_to_read > 0
