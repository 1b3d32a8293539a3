"""What a site's container sees of the host: only what the site file names, at the place where it will be looked for."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from silotune.deploy.compose import HOME, OVERRIDE, WORK, Mount, User
from silotune.errors import InputError
from silotune.io.files import full_path
from silotune.schema.site import Site

# A mount at one of these, or above one, would hide what the container needs.
_RESERVED = (WORK, HOME, "/cache", "/opt/silotune", "/usr/bin", "/usr/lib", "/bin", "/lib", "/etc", "/dev", "/proc")
_MOST_LINKS = 40
_ENCODER_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")


def mounts_of(site: Site, folder: Path, user: User) -> list[Mount]:
    """Only the folders of the ledger, the log and the adapters can be written."""
    home = user.home if user.home and user.uid != os.geteuid() else str(Path.home())
    plan = _Plan(folder, home)
    for name in (*(os.path.dirname(file) for file in (site.ledger, site.log) if file), site.adapters):  # noqa: PTH120
        plan.add(name, read_only=False)
    for name in _files(site):
        plan.add(name)
    models = {each: each for each in site.policy.models} | site.model_folders
    scorers = {each: each for each in site.policy.scorers} | site.scorer_paths
    for name in (*models.values(), *scorers.values()):
        plan.add(name, with_links=True)
    # A Detoxify checkpoint needs its encoder's configuration and tokenizer beside it.
    for name in (path for scorer, path in site.scorer_paths.items() if scorer.partition(":")[0] == "detoxify"):
        for beside in (str(Path(name).with_name(each)) for each in _ENCODER_FILES):
            if full_path(beside, folder).exists():
                plan.add(beside)
    return plan.mounts()


def _files(site: Site) -> Iterator[str]:
    yield site.keys
    if site.connection:
        yield site.connection.ca
    if site.console:
        yield from filter(None, (site.console.certificate, site.console.key))
    for each in site.datasets.values():
        named = (each.train, each.test, each.rows, each.join.file if each.join else None)
        yield from (name for name in named if name and not name.startswith("hf:"))


class _Plan:
    def __init__(self, folder: Path, home: str) -> None:
        self._folder, self._home = folder, home
        self._mounts = {WORK: Mount(WORK, ".")}

    def add(self, name: str, *, read_only: bool = True, with_links: bool = False) -> None:
        """`with_links` adds what a folder's links lead to, as those of a model in Hugging Face's cache."""
        first, _, rest = name.partition("/")
        if first == "~":
            source, target = Path(self._home, rest.lstrip("/")), Path(HOME, rest.lstrip("/"))
        elif first.startswith("~") and os.path.expanduser(first) != first:  # noqa: PTH111
            raise InputError(f"A container does not know the user in '{name}'. Write the whole path in the site file.")
        else:
            source, target = Path(name), Path(WORK, name)
        source, target = self._reach(name, source, _plain(target), read_only)
        if with_links:
            for link in sorted(filter(Path.is_symlink, (self._folder / source).rglob("*"))):
                self._reach(name, link, target / link.relative_to(self._folder / source), True)

    def mounts(self) -> list[Mount]:
        """Without those that a mount above them makes needless."""
        kept: list[Mount] = []
        for mount in sorted(self._mounts.values()):
            above = [each for each in kept if Path(mount.target).is_relative_to(each.target)]
            if not (above and self._shows(above[-1], mount) and (mount.read_only or not above[-1].read_only)):
                kept.append(mount)
        return kept

    def _reach(self, name: str, source: Path, target: Path, read_only: bool) -> tuple[Path, Path]:
        """A link inside a mounted folder is followed in the container, so its own target has to be there too."""
        for _ in range(_MOST_LINKS):
            if not (found := self._link_on_the_way(target)):
                break
            link, seen_at = found
            rest = target.relative_to(seen_at)
            source = link.parent.resolve() / link.readlink() / rest
            target = _plain(seen_at.parent / link.readlink() / rest)
        else:
            raise InputError(f"The links in '{name}' lead in a circle. Mend them.")
        mount = Mount(str(target), self._spelt(source), read_only)
        other = self._mounts.get(mount.target)
        hides = other is None and any(Path(place).is_relative_to(target) for place in _RESERVED)
        if hides or (other and not self._shows(other, mount)):
            raise InputError(
                f"In a container, '{name}' would be at {target}, which is taken. Write its whole path in the site "
                f"file or move it; or keep the present compose file, and mount it in {OVERRIDE}."
            )
        self._mounts[mount.target] = replace(other, read_only=other.read_only and read_only) if other else mount
        return source, target

    def _link_on_the_way(self, target: Path) -> tuple[Path, Path] | None:
        """The first link that the container would meet, as the host has it and as the container does."""
        for place in (*reversed(target.parents), target):
            above = [each for each in self._mounts.values() if Path(each.target) in place.parents]
            if above and (link := self._on_host(max(above), place)).is_symlink():
                return link, place
        return None

    def _shows(self, above: Mount, mount: Mount) -> bool:
        shown, wanted = self._on_host(above, Path(mount.target)), self._folder / mount.source
        return os.path.realpath(shown) == os.path.realpath(wanted)

    def _on_host(self, mount: Mount, place: Path) -> Path:
        return self._folder / mount.source / place.relative_to(mount.target)

    def _spelt(self, source: Path) -> str:
        """Compose shortens `a/..` without regard to links, so such a path is resolved here."""
        if ".." in source.parts:
            return os.path.realpath(self._folder / source)
        return str(source) if source.is_absolute() or not source.parts else f"./{source}"


def _plain(path: Path) -> Path:
    return Path(os.path.normpath(path))
