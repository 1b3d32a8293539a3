"""`silotune federation`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import silotune
from silotune.cli.options import AsJson, DataRoot, JobFile, JsonLogs, Overrides, StatsEpsilon, StatsOut, group
from silotune.errors import RunError

if TYPE_CHECKING:
    from silotune.api.federation import Federation

commands = group("Run the coordinator of a real federation, and its jobs.")

Folder = Annotated[Path, typer.Option("--dir", help="The federation's folder. Default: this one.")]
NewFolder = Annotated[Path, typer.Argument(metavar="FOLDER", hidden=True)]
Name = Annotated[str, typer.Argument(metavar="NAME", hidden=True)]
Detach = Annotated[bool, typer.Option("--detach", help="Return once it has started.")]

_HERE, _FEW_DAYS = Path(), 30


@commands.command()
def init(
    folder: NewFolder,
    address: Annotated[str, typer.Option(help="Where hospitals will reach the gateway, as host:port.")],
    listen: Annotated[
        str | None, typer.Option(help="Where it listens. Default: all addresses, unless --address is loopback.")
    ] = None,
    control_port: Annotated[int, typer.Option(help="The SuperLink's port, on 127.0.0.1 alone.")] = 8000,
) -> None:
    """Make the CA, certificates, connection settings and compose file in FOLDER."""
    made = silotune.Federation.create(folder, address, listen=listen, control_port=control_port)
    print(f"Made {made.folder}. Start it there with `docker compose up -d` or `silotune federation up`.")
    print(f"Send {made.invitation} to each hospital, and admit the card that it sends back.")


@commands.command()
def demo(folder: NewFolder) -> None:
    """Prepare a coordinator and three synthetic clinics in FOLDER, for the demo's compose file."""
    from silotune.api.federation_demo import prepare_demo

    prepare_demo(folder.absolute())
    print(f"The demo's folders are in {folder.absolute()}.")


@commands.command()
def up(folder: Folder = _HERE, json_logs: JsonLogs = False) -> None:
    """Run the compose file's services without Docker. Needs nginx."""
    # `Federation` takes seconds to import, in which other commands could not tell that the services are starting.
    from silotune.deploy.coordinator import CoordinatorFolder
    from silotune.io.files import full_path

    CoordinatorFolder(full_path(folder)).up("json" if json_logs else "text")


@commands.command()
def admit(cards: Annotated[list[Path], typer.Argument(metavar="CARD...", hidden=True)], folder: Folder = _HERE) -> None:
    """Admit sites by their public keys.

    CARD is a site's card.toml.
    """
    federation = silotune.Federation(folder)
    for card in cards:
        print(f"Admitted {federation.admit(card)}.")


@commands.command()
def revoke(site: Annotated[str, typer.Argument(metavar="SITE", hidden=True)], folder: Folder = _HERE) -> None:
    """Refuse a site's key from now on."""
    silotune.Federation(folder).revoke(site)
    print(f"Revoked {site}. To return, it needs a new key.")


@commands.command()
def status(folder: Folder = _HERE, as_json: AsJson = False) -> None:
    """Show who is online, and the runs."""
    import json
    from dataclasses import asdict

    from silotune.cli.terminal import print_table

    found = silotune.Federation(folder).status()
    if as_json:
        sites = [{key: value for key, value in asdict(node).items() if key != "key"} for node in found.sites]
        print(json.dumps({"format": 1, **asdict(found), "sites": sites}, indent=2))
        return
    rows = [[n.name or str(n.id), "online" if n.online else "offline", n.last_connected[:19]] for n in found.sites]
    print_table(["Site", "State", "Last connected (UTC)"], rows, left=3)
    if found.runs:
        runs = [[run.name, run.state, str(run.rounds), run.detail] for run in found.runs]
        print_table(["Run", "State", "Rounds", ""], runs, left=4)
    advice = " Run `silotune federation renew`." if found.certificate_days < _FEW_DAYS else ""
    print(f"The certificates expire in {found.certificate_days} days.{advice}")


@commands.command()
def ask(
    job: JobFile,
    folder: Folder = _HERE,
    data_root: DataRoot = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Ask every site whether it would accept a job.

    Nothing is spent, and each site lists JOB for approval. Exits with 1 unless all accept.
    """
    from silotune.cli.terminal import print_table
    from silotune.schema.spec import SHORT

    if sys.stderr.isatty():
        print("Asking the sites. A site that is busy, or has yet to load the model, may take minutes.", file=sys.stderr)
    answers = silotune.Federation(folder).ask(job, data_root=data_root, overrides=overrides or ())
    if as_json:
        print(answers.model_dump_json(indent=2))
    else:
        rows = []
        for name, site in answers.sites.items():
            said = site.reason
            if site.enrolled and (account := site.enrolled.account):
                said = f"{site.enrolled.size:,} units, noise {account.noise_multiplier:.2f}, "
                said += f"{account.lifetime_share:.1%} of its lifetime budget"
            rows.append([name, site.state, said])
        print(f"Job {answers.job[:SHORT]}")
        print_table(["Site", "Answer", ""], rows, left=3)
        for line in answers.warnings:
            print(line)
    if answers.undecided:
        if not as_json:
            print(f"The job now waits for a decision at {', '.join(answers.undecided)}. Ask again later, or submit it.")
        raise typer.Exit(1)
    if not answers.accepted:
        raise RunError(answers.conflict or "Not every site can take the job. The reasons are above.")


@commands.command()
def stats(
    job: JobFile,
    epsilon: StatsEpsilon = None,
    folder: Folder = _HERE,
    data_root: DataRoot = None,
    overrides: Overrides = None,
    out: StatsOut = None,
    as_json: AsJson = False,
) -> None:
    """Count labels, usable rows and lengths at the real sites, with noise.

    JOB is a job.toml file. Each site approves the counts, and is charged for them, as for any job.
    """
    from silotune.cli.display import show_stats
    from silotune.server_app.lines import LineWatcher

    watcher = None if as_json else LineWatcher()
    federation = silotune.Federation(folder)
    result = federation.stats(
        job, epsilon=epsilon, data_root=data_root, overrides=overrides or (), out=out, watcher=watcher
    )
    show_stats(result, as_json=as_json)


@commands.command()
def submit(
    job: JobFile,
    name: Annotated[str | None, typer.Option(help="The run's name. Default: the job file's.")] = None,
    folder: Folder = _HERE,
    data_root: DataRoot = None,
    overrides: Overrides = None,
    detach: Detach = False,
) -> None:
    """Start a job at the real sites, and follow it.

    JOB is a job.toml file. Its simulated sites' files are neither read nor sent.
    """
    federation = silotune.Federation(folder)
    name = federation.submit(job, name=name, data_root=data_root, overrides=overrides or ())
    print(f"Submitted as '{name}'.", flush=True)
    if not detach:
        _follow(federation, name)


@commands.command()
def follow(name: Name, folder: Folder = _HERE) -> None:
    """Show a run's rounds until it ends. Exits with 0 only if it completes."""
    _follow(silotune.Federation(folder), name)


@commands.command()
def stop(name: Name, folder: Folder = _HERE) -> None:
    """Stop a run. It can be resumed."""
    silotune.Federation(folder).stop(name)
    print(f"Stopped '{name}'. What the sites have spent on it stays spent.")


@commands.command()
def resume(name: Name, folder: Folder = _HERE, detach: Detach = False) -> None:
    """Go on from a run's last finished round, or send its adapter to the sites that missed it."""
    federation = silotune.Federation(folder)
    federation.resume(name)
    if not detach:
        _follow(federation, name)


@commands.command()
def fetch(name: Name, out: Annotated[Path, typer.Option(help="A new folder.")], folder: Folder = _HERE) -> None:
    """Copy out a completed run, with its adapter and report."""
    print(f"Run folder: {silotune.Federation(folder).fetch(name, out)}")


@commands.command()
def renew(folder: Folder = _HERE) -> None:
    """Renew the certificates, and rewrite the files that follow from federation.toml."""
    for note in silotune.Federation(folder).renew():
        print(note)
    print("Renewed. Restart the services. The sites' copies of the CA stay good until their own date.")


@commands.command()
def prune(folder: Folder = _HERE) -> None:
    """Remove the sites' messages from the SuperLink's database."""
    print(f"Pruned, which freed {silotune.Federation(folder).prune():,} bytes.")


def _follow(federation: "Federation", name: str) -> None:
    from silotune.server_app.lines import LineWatcher, closing_lines

    try:
        summary = federation.follow(name, LineWatcher())
    except KeyboardInterrupt:
        raise RunError(f"The run goes on. `silotune federation stop {name}` ends it.") from None
    print("\n".join(closing_lines(summary, federation.run_folder(name) / "adapter")))
