"""The demo's job, on the synthetic clinics."""

from pathlib import Path

from silotune.data.demo.clinics import CLINICS, LABELS, write_clinics
from silotune.io.atomic import write_atomically
from silotune.io.disk import writing

_JOB = f"""\
# Three synthetic clinics triage notes together. Every patient and note here is made up.
model = "sentence-transformers/all-MiniLM-L6-v2"
task = "classification"
labels = {list(LABELS)}
validation = "validation.csv"

[data]
text = "{{note}}"
label = "triage"
unit = "patient_id"

# Each clinic adds a share of the noise. That assumes that at most one other clinic is dishonest.
[privacy]
mechanism = "shared-noise"
"""

_SITE = """
[sites.{name}]
train = "{name}.csv"
test = "{name}-test.csv"
epsilon = {epsilon}
"""

_BUDGETS = (3.0, 2.0, 1.0)


def write_demo(folder: Path) -> Path:
    """Write the clinics' files and their job, and return the job's path."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        write_clinics(folder)
    sites = (_SITE.format(name=name, epsilon=epsilon) for name, epsilon in zip(CLINICS, _BUDGETS, strict=True))
    path = folder / "job.toml"
    write_atomically(path, (_JOB + "".join(sites)).encode())
    return path
