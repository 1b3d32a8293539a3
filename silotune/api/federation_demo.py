"""The folders of the all-in-one demo: a coordinator, and a site for each synthetic clinic."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from silotune.api.federation import Federation
from silotune.api.hospital import Hospital
from silotune.deploy.compose import DEMO, DEMO_SITES
from silotune.errors import InputError
from silotune.io.files import load_toml
from silotune.schema.deployment import Card, Coordinator
from silotune.server_app.demo import write_demo
from silotune.server_app.jobs import load_job

JOB = "data/job.toml"

_READY = ".ready"
_CLAIMS = """\
purpose = "Sort incoming notes by how urgently the patient should be seen, so that the urgent ones are read first."
requester = "The demo's operator"
reference = "None is needed: every patient in the demo is made up."
"""
_POLICY = (
    'policy.mechanisms=["dp-sgd", "shared-noise"]',
    "populations.patients.dishonest_sites=1",
    "policy.require_secure_sum=true",
    'policy.required_fields=["purpose", "requester"]',
)


def prepare_demo(
    folder: Path,
    coordinator: Coordinator = DEMO,
    consoles: Mapping[str, str] | None = None,
    overrides: Sequence[str] = (),
) -> None:
    """A folder that is ready is left as it is, ledgers and all.

    With `consoles`, the address of each site's, a person decides there. Otherwise the sites approve every job.
    `overrides` are those with which the job will be submitted.
    """
    if (folder / _READY).exists():
        return
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder. Choose another.")
    job = write_demo((folder / JOB).parent)
    job.write_text(_CLAIMS + job.read_text(encoding="utf-8"), encoding="utf-8")
    federation = Federation.create(folder / "coordinator", coordinator.address, control_port=coordinator.control_port)
    sites = [
        Hospital.create(
            folder / name,
            name,
            models=[load_job(job, None, overrides).model],
            train=job.with_name(f"{name}.csv"),
            test=job.with_name(f"{name}-test.csv"),
            size=500,
            unit="patient_id",
            columns={"text": "{note}", "label": "triage"},
            invitation=federation.invitation,
            overrides=[*_POLICY, f'console.listen="{consoles[name]}"' if consoles else "policy.approval=automatic"],
        )
        for name in DEMO_SITES
    ]
    cards = [load_toml(site.folder / "card.toml", Card) for site in sites]
    for site in sites:
        with site.file.open("a") as file:
            file.writelines(f'{card.name} = "{card.roster_key}"\n' for card in cards)
    (folder / _READY).touch()
