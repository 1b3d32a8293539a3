"""Making a hospital's folder: its site file, keys, ledger and compose file."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from pydantic import ValidationError

from silotune.deploy import compose
from silotune.deploy.certificates import CA, days_left
from silotune.deploy.mounts import mounts_of
from silotune.errors import InputError
from silotune.io.atomic import write_atomically
from silotune.io.files import apply_overrides, describe, full_path, load_toml, save_toml
from silotune.privacy import keys
from silotune.schema.deployment import Card, Invitation
from silotune.schema.site import Policy, Site

SITE, CARD, STATE = "site.toml", "card.toml", "state"

_NOTES = {
    "populations": "A budget is for all jobs, ever, and is fixed by its first charge. Its name identifies it.",
    "datasets": "`size` is public, and steers training: declare a round figure, and keep it.",
    "roster": "For a secure sum: a line for each other site, from its card.toml. Get it from that site itself.",
}


def create_site(folder: Path, document: dict[str, Any], invitation: Path | None, overrides: Sequence[str]) -> Path:
    """`document` holds the keys that have no default."""
    # Imported here, since it brings PyTorch, which the other commands of this module do without.
    from silotune.privacy.ledger import Ledger

    for name in (SITE, CARD, STATE, "keys", compose.FILE, CA):
        if (folder / name).exists():
            raise InputError(f"{folder / name} exists, and a new site would forget what was spent. Choose another.")
    invited = load_toml(invitation, Invitation) if invitation else None
    places = {"format": 1, "ledger": f"{STATE}/ledger.sqlite", "adapters": f"{STATE}/adapters"}
    document = places | document | ({"connection": {"address": invited.address}} if invited else {})
    try:
        site = Site.model_validate(apply_overrides(document, overrides))
        if invited:
            days_left(invited.ca.encode())
    except ValidationError as error:
        raise InputError(describe(error)) from None
    except ValueError:
        raise InputError(f"`ca` in {invitation} is no certificate. Ask the operator for the file again.") from None
    (folder / STATE).mkdir(mode=0o700, parents=True)
    keys.make_node_key(full_path(site.keys, folder))
    keys.make_roster_key(full_path(site.keys, folder))
    Ledger.create(full_path(site.ledger, folder))
    if invited:
        write_atomically(folder / CA, invited.ca.encode())
    complete(site, folder)
    write_atomically(folder / SITE, "".join(_commented(site)).encode())
    return folder / SITE


def complete(site: Site, folder: Path) -> None:
    """Write the card and compose file, where the site has keys and lacks its card."""
    held = full_path(site.keys, folder)
    if (folder / CARD).exists() or not all((held / name).exists() for name in (keys.NODE, keys.ROSTER)):
        return
    write_card(site, folder)
    if not (folder / compose.FILE).exists():
        # A site that no container could hold still runs without one. `site compose` says what is in the way.
        with suppress(InputError):
            write_compose(site, folder)
    _hand_over(site, folder)


def _hand_over(site: Site, folder: Path) -> None:
    held = full_path(site.keys, folder)
    for place in filter(Path.exists, (folder / STATE, held)):
        compose.hand_over(place, compose.user_for(held / keys.NODE))


def write_card(site: Site, folder: Path) -> Card:
    # This brings PyTorch, which a health check must not wait for.
    from silotune.privacy.secure_sum import public_key

    held = full_path(site.keys, folder)
    node = keys.node_key(held).public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    card = Card(format=1, name=site.name, node_key=node.decode(), roster_key=public_key(keys.roster_key(held)))
    save_toml(folder / CARD, card)
    return card


def write_compose(site: Site, folder: Path, *, gpu: bool | None = None) -> Path:
    """Without `gpu`, the file keeps what it reserves, and a first one reserves a GPU where there is a driver."""
    if not (key := full_path(site.keys, folder) / keys.NODE).exists():
        raise InputError(f"{key} is missing, and the container runs as its owner. Restore it, or run `site rekey`.")
    gpu = compose.reserves_gpu(folder) if gpu is None else gpu
    gpu = shutil.which("nvidia-smi") is not None if gpu is None else gpu
    user = compose.user_for(key)
    text = compose.hospital_file(user, mounts_of(site, folder, user), gpu, site.console is not None)
    write_atomically(folder / compose.FILE, text.encode())
    if key.stat().st_uid == 0:
        _hand_over(site, folder)
    return folder / compose.FILE


def _commented(site: Site) -> Iterator[str]:
    """With the whole policy spelt out, so that an officer sees it and no later default changes it."""
    document = site.model_dump(exclude_none=True, exclude_unset=True)
    tables = {key: document.pop(key) for key, value in list(document.items()) if isinstance(value, dict)}
    yield "# What this hospital holds, and what it permits. No job can override it.\n"
    yield tomli_w.dumps(document) + "\n[policy]\n"
    for key, field in Policy.model_fields.items():
        value = getattr(site.policy, key)
        yield f"# {field.description}\n"
        yield f"# {key} = 1.0\n" if value is None else f"{key} = {json.dumps(value, ensure_ascii=False)}\n"
    for key, table in (tables | {"roster": site.roster}).items():
        if key != "policy":
            yield (f"\n# {_NOTES[key]}\n" if key in _NOTES else "\n") + tomli_w.dumps({key: table})
