"""The folders of the all-in-one demo: a coordinator, and a site for each synthetic clinic."""

from pathlib import Path

from silotune.api.federation import Federation
from silotune.api.hospital import Hospital
from silotune.deploy.compose import DEMO, DEMO_SITES
from silotune.errors import InputError
from silotune.io.files import load_toml
from silotune.schema.deployment import Card
from silotune.server_app.demo import write_demo
from silotune.server_app.jobs import load_job

_READY = ".ready"


def prepare_demo(folder: Path) -> None:
    """A folder that is ready is left as it is, ledgers and all."""
    if (folder / _READY).exists():
        return
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty. Choose another folder.")
    job = write_demo(folder / "data")
    with job.open("a") as file:
        file.write("\n[server]\nsecure_sum = true\n")
    federation = Federation.create(folder / "coordinator", DEMO.address, control_port=DEMO.control_port)
    sites = [
        Hospital.create(
            folder / name,
            name,
            models=[load_job(job).model],
            train=job.with_name(f"{name}.csv"),
            test=job.with_name(f"{name}-test.csv"),
            size=500,
            unit="patient_id",
            columns={"text": "{note}", "label": "triage"},
            invitation=federation.invitation,
            overrides=["policy.approve_up_to=3.0", "policy.require_secure_sum=true"],
        )
        for name in DEMO_SITES
    ]
    cards = [load_toml(site.folder / "card.toml", Card) for site in sites]
    for site in sites:
        with site.file.open("a") as file:
            file.writelines(f'{card.name} = "{card.roster_key}"\n' for card in cards)
    (folder / _READY).touch()
