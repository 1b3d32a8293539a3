"""`silotune site`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import silotune
from silotune.cli import console
from silotune.cli.options import HERE, AsJson, JsonLogs, Overrides, SiteFile, group
from silotune.errors import InputError, RunError

commands = group("Run a hospital's node, and decide what it takes part in.")
commands.command()(console.console)
commands.add_typer(console.accounts, name="account")

Digest = Annotated[str, typer.Argument(metavar="DIGEST", hidden=True)]
Reason = Annotated[
    str | None, typer.Option(help="Your reason, which goes into the log. In a terminal you are asked for it.")
]
By = Annotated[str | None, typer.Option(help="Who decided, for the log. Your system account is logged as well.")]


@commands.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", hidden=True)],
    name: Annotated[str, typer.Option(help="The name by which jobs will know this site.")],
    model: Annotated[list[str], typer.Option(help="A model that jobs may use. Repeatable.")],
    train: Annotated[Path, typer.Option(help="The training file.")],
    unit: Annotated[str, typer.Option(help="The column that names the patient, or `row`.")],
    size: Annotated[int, typer.Option(help="About how many units there are. It is public, so use a round figure.")],
    text: Annotated[str | None, typer.Option(help="Template of the text, such as {note}.")] = None,
    label: Annotated[str | None, typer.Option(help="The column that holds the class.")] = None,
    prompt: Annotated[str | None, typer.Option(help="For generation: template of the prompt.")] = None,
    response: Annotated[str | None, typer.Option(help="For generation: template of the answer.")] = None,
    test: Annotated[Path | None, typer.Option(help="A held-out file.")] = None,
    epsilon: Annotated[float, typer.Option(help="The lifetime budget, which cannot change once used.")] = 8.0,
    invitation: Annotated[Path | None, typer.Option(help="The operator's invitation.toml.")] = None,
    overrides: Overrides = None,
) -> None:
    """Write a strict site.toml in FOLDER, and make the site's keys, ledger and compose file."""
    from silotune.deploy.spending import new_budget_in_words

    given = {"text": text, "label": label, "prompt": prompt, "response": response}
    made = silotune.Hospital.create(
        folder,
        name,
        models=model,
        train=train,
        size=size,
        unit=unit,
        columns={key: value for key, value in given.items() if value},
        test=test,
        epsilon=epsilon,
        invitation=invitation,
        overrides=overrides or (),
    )
    for population in made.site.populations.values():
        print(*new_budget_in_words(population), sep="\n", end="\n\n")
    print(f"Read {made.file}. Send {made.folder / 'card.toml'} to the operator: it holds only public keys.")
    print("Then, in that folder: `silotune site check`, and `silotune site start`.")


@commands.command()
def check(site: SiteFile = HERE) -> None:
    """Try the keys, ledger, data, device, models and connection. Exits with 2 if anything must be mended."""
    from silotune.io.logs import printable

    problems = 0
    for finding in silotune.Hospital(site).check():
        print(f"{finding.level:8}{finding.topic}: {printable(finding.text)}", flush=True)
        problems += finding.level == "problem"
    if problems:
        raise InputError(f"The site has {problems} problem{'s' * (problems > 1)} to mend. The reasons are above.")


@commands.command()
def start(site: SiteFile = HERE, json_logs: JsonLogs = False) -> None:
    """Connect, and answer jobs with the installed code. Nothing that the operator sends is run."""
    silotune.Hospital(site).start("json" if json_logs else "text")


@commands.command()
def status(site: SiteFile = HERE) -> None:
    """Exit with 0 if the site is online: the coordinator acknowledges it, and it is ready for a job."""
    found = silotune.Hospital(site).health()
    if found.state == "offline":
        raise RunError(f"The site is offline, and keeps trying. {found.detail} `silotune site check` may say more.")
    if found.state != "online":
        raise RunError(found.detail)
    print(found.detail)


@commands.command()
def jobs(
    digest: Annotated[str | None, typer.Argument(metavar="[DIGEST]", hidden=True)] = None,
    site: SiteFile = HERE,
    as_json: AsJson = False,
) -> None:
    """List the jobs that were asked of this site, each as a plan.

    The newest that wait are tried on this site's data, and nothing of that is sent. With DIGEST, try that job and show
    every setting.
    """
    from silotune.cli import site_requests

    found = silotune.Hospital(site).jobs(digest, brief=not as_json)
    site_requests.show_jobs(found, whole=digest is not None, as_json=as_json)


@commands.command()
def approve(
    digest: Digest,
    site: SiteFile = HERE,
    confirm: Annotated[bool, typer.Option("--confirm", help="Approve it even if it would waste the budget.")] = False,
    reason: Reason = None,
    by: By = None,
) -> None:
    """Permit one run of the job with this DIGEST.

    The job is first tried on this site's data. One that would waste the budget, or take most of what is left, needs a
    confirmation.
    """
    from silotune.cli import site_requests
    from silotune.schema.review import PENDING

    confirmed = confirm or (sys.stdin.isatty() and site_requests.confirmed)
    hospital = silotune.Hospital(site)
    request = hospital.request(digest) if confirm else hospital.jobs(digest)[0]
    if request.state not in PENDING:
        site_requests.warn_of_earlier_decision(request, ask=sys.stdin.isatty() and not confirm)
    hospital.approve(request, confirm=confirmed, reason=_asked(reason), by=by)
    print("Approved, for one run. Any change to the job, and any further run, needs a new approval.")


@commands.command()
def reject(digest: Digest, site: SiteFile = HERE, reason: Reason = None, by: By = None) -> None:
    """Refuse the job with this DIGEST, and leave any run of it."""
    silotune.Hospital(site).reject(digest, reason=_asked(reason), by=by)
    print("Rejected.")


@commands.command()
def pause(
    site: SiteFile = HERE,
    reason: Annotated[str, typer.Option(help="Your reason, which goes into the log.")] = "",
    by: By = None,
) -> None:
    """Stop all replies at once, even to work in hand."""
    silotune.Hospital(site).pause(reason=reason, by=by)
    print("The site is paused. It sends only a notice of the pause, until you run `silotune site unpause`.")


@commands.command()
def unpause(site: SiteFile = HERE, reason: Reason = None, by: By = None) -> None:
    """Answer again."""
    silotune.Hospital(site).pause(False, reason=_asked(reason), by=by)
    print("The site answers again.")


@commands.command()
def ledger(
    site: SiteFile = HERE,
    last: Annotated[int, typer.Option(min=0, help="How many of the log's last lines to show.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Show what each job spent, and the log of what left."""
    from silotune.cli import site_display

    hospital = silotune.Hospital(site)
    site_display.show_ledger(hospital.ledger(), *hospital.log(), last=last, as_json=as_json)


@commands.command()
def verify(
    site: SiteFile = HERE,
    earlier: Annotated[str | None, typer.Option(help="A hash that an earlier verification printed.")] = None,
) -> None:
    """Check the log's chain of hashes, and that the ledger agrees with it."""
    entries, head = silotune.Hospital(site).log()
    if earlier and earlier.strip().lower() not in {head, *(entry.previous for entry in entries)}:
        raise InputError("No line of the log has that hash, so the log has been rewritten. Compare it with a backup.")
    gap = " It begins after a break." if entries and entries[0].kind == "break" else ""
    print(f"The log's {len(entries):,} lines are intact.{gap}" + (f" Its last hash is {head}." if head else ""))


@commands.command()
def evaluate(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", hidden=True)] = None,
    site: SiteFile = HERE,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Did joining pay off? Compare four models on the held-out file.

    RUN is the start of a run's id. Default: the latest adapter that was received. Nothing is sent.
    """
    from silotune.cli import progress, site_display

    with progress.shown(None) as watcher:
        result, folder = silotune.Hospital(site).evaluate(
            run, overrides=overrides or (), watcher=None if as_json else watcher
        )
    if as_json:
        print(result.model_dump_json(indent=2))
    else:
        site_display.show_own_comparison(result, folder)


@commands.command()
def backup(out: Annotated[Path, typer.Argument(metavar="FOLDER", hidden=True)], site: SiteFile = HERE) -> None:
    """Copy the ledger, log, keys and site file into a new FOLDER. The site may be running."""
    silotune.Hospital(site).backup(out)
    print(f"Backed up to {out}. It holds the private keys, so keep it in the hospital.")


@commands.command()
def restore(
    source: Annotated[Path | None, typer.Argument(metavar="[BACKUP]", hidden=True)] = None,
    record: Annotated[Path | None, typer.Option(help="The server's record of this site, from the operator.")] = None,
    new_log: Annotated[bool, typer.Option("--new-log", help="Give up a log that is lost or damaged.")] = False,
    site: SiteFile = HERE,
) -> None:
    """Put back what is lost from BACKUP, and add the later charges that the log or the server's record shows."""
    hospital = silotune.Hospital.from_backup(source, site) if source else silotune.Hospital(site)
    done = hospital.restore(source, record=record, new_log=new_log)
    print("\n".join(done) or "No charge was missing, and the ledger agrees with the log.")


@commands.command()
def rekey(
    roster: Annotated[bool, typer.Option("--roster", help="Also replace the key of the secure sum.")] = False,
    site: SiteFile = HERE,
) -> None:
    """Replace the node's key, and rewrite card.toml."""
    silotune.Hospital(site).rekey(roster=roster)
    print(f"Send the new card.toml to the operator{', and to every other site' if roster else ''}.")


@commands.command()
def compose(
    gpu: Annotated[
        bool | None, typer.Option("--gpu/--no-gpu", help="Reserve an NVIDIA GPU, or none. Default: as before.")
    ] = None,
    site: SiteFile = HERE,
) -> None:
    """Rewrite compose.yaml, after an upgrade or a change of the site's paths."""
    print(f"Wrote {silotune.Hospital(site).write_compose(gpu=gpu)}.")


def _asked(reason: str | None) -> str:
    """A script that gives no reason is not held up, and the log then shows that it gave none."""
    if reason is None and sys.stdin.isatty() and sys.stdout.isatty():
        return typer.prompt("Your reason, for the log", default="", show_default=False)
    return reason or ""
