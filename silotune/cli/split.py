"""`silotune split`."""

import logging
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from silotune.cli.options import (
    AsJson,
    DataFile,
    DataRoot,
    JobFile,
    Overrides,
    Resume,
    RunOut,
    RunPath,
    as_overrides,
    group,
)
from silotune.errors import InputError

commands = group("Train with the middle of the model on a remote server. This has no formal privacy guarantee.")

Server = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="The server's address. The default is the job's.")
]
Authority = Annotated[Path | None, typer.Option("--ca", help="The PEM file of the server's certificate authority.")]
TokenFile = Annotated[Path | None, typer.Option(help="The file that holds this client's token.")]
Local = Annotated[bool, typer.Option("--local", help="Start a server on this machine and use it.")]


@commands.command()
def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL", hidden=True)],
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="The address to listen on. Port 0 picks a free port.")
    ] = "127.0.0.1:50051",
    front: Annotated[int, typer.Option(min=1, help="A client must keep at least this many first layers.")] = 1,
    back: Annotated[int, typer.Option(min=0, help="A client must keep at least this many last layers.")] = 1,
    state: Annotated[Path, typer.Option(help="The folder for the clients' checkpoints.")] = Path("split-state"),
    cert: Annotated[Path | None, typer.Option(help="The server's certificate chain, as PEM.")] = None,
    key: Annotated[Path | None, typer.Option(help="The certificate's private key, as PEM.")] = None,
    clients: Annotated[Path | None, typer.Option(help="A TOML file with each client's token under [tokens].")] = None,
    sessions: Annotated[int, typer.Option(min=1, help="The number of sessions that may be open at once.")] = 4,
    session_mb: Annotated[int, typer.Option(min=1, help="The estimated memory that one session may use.")] = 4096,
    idle_seconds: Annotated[float, typer.Option(help="A session expires after this long without a call.")] = 900,
    device: Annotated[str, typer.Option(help="Where to compute: auto, cpu, cuda or cuda:N.")] = "auto",
    precision: Annotated[str, typer.Option(help="The number format: auto, bf16 or fp32.")] = "auto",
) -> None:
    """Run the middle layers of a model for split clients.

    MODEL is a Hugging Face id or a folder. A server that other machines can reach needs --cert, --key and --clients.
    """
    from silotune.api.split import split_serve
    from silotune.schema.split_run import NO_GUARANTEE

    with (
        suppress(KeyboardInterrupt),
        split_serve(
            model,
            listen=listen,
            front=front,
            back=back,
            state=state,
            cert=cert,
            key=key,
            clients=clients,
            sessions=sessions,
            session_mb=session_mb,
            idle_seconds=idle_seconds,
            device=device,
            precision=precision,
        ) as address,
    ):
        logger = logging.getLogger("silotune.split")
        logger.setLevel(logging.INFO)
        logger.addHandler(logging.StreamHandler())
        logger.propagate = False
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        print(f"Serving {model} on {address}\n{NO_GUARANTEE}", flush=True)
        threading.Event().wait()


@commands.command()
def train(
    job: JobFile,
    server: Server = None,
    ca: Authority = None,
    token_file: TokenFile = None,
    local: Local = False,
    record: Annotated[
        bool, typer.Option("--record", help="Keep a sample of the traffic and its private text for `split attack`.")
    ] = False,
    data_root: DataRoot = None,
    overrides: Overrides = None,
    out: RunOut = None,
    resume: Resume = False,
) -> None:
    """Train a model whose middle layers run on a server.

    JOB is a split job's TOML file.
    """
    from silotune.api.split import split_train
    from silotune.cli import display, progress
    from silotune.report.split import held_out_table
    from silotune.schema.split_run import NO_GUARANTEE

    losses: list[float] = []

    def on_step(done: int, total: int, loss: float) -> None:
        losses.append(loss)
        if done % min(25, max(1, total // 10)) == 0 or done == total:
            print(f"Step {done:,} of {total:,}: loss {sum(losses) / len(losses):.3f}", flush=True)
            losses.clear()

    overrides = [*(overrides or ()), *_remote(server, ca, token_file, local)]
    print(NO_GUARANTEE, flush=True)
    with progress.shown(None):
        result = split_train(
            job,
            local=local,
            record=record,
            data_root=data_root,
            overrides=overrides,
            out=out,
            resume=resume,
            on_step=on_step,
        )
    print()
    display._titled(held_out_table(result.summary))
    print(f"Adapter: {result.adapter}\nReport: {result.report}")
    if record:
        print("The transcript in the run's folder holds private text, so protect it as you do the records.")
        print(f"To see what the server could read, run: silotune split attack {result.folder}")


@commands.command()
def predict(
    run: RunPath,
    file: DataFile = None,
    text: Annotated[
        list[str] | None, typer.Option(help="A text to use instead of a file. You may give several.")
    ] = None,
    server: Server = None,
    ca: Authority = None,
    token_file: TokenFile = None,
    local: Local = False,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="A new .csv or .jsonl file to write instead of standard output.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens that an answer may have.")] = 256,
) -> None:
    """Classify or generate through a server, under the run's defence.

    RUN is a split run's folder. Each row of FILE is predicted.
    """
    from silotune.api.split_using import split_predict
    from silotune.cli import predictions
    from silotune.schema.split_run import NO_GUARANTEE

    if bool(text) == bool(file):
        raise InputError("Give either a FILE or --text.")
    predictions.check_destination(out)
    overrides = [*(overrides or ()), *_remote(server, ca, token_file, local)]
    print(NO_GUARANTEE, file=sys.stderr)
    results = split_predict(run, text or (), file=file, local=local, overrides=overrides, max_new_tokens=max_new_tokens)
    predictions.write(results, out)


@commands.command()
def attack(
    run: RunPath,
    searches: Annotated[int, typer.Option(min=0, help="How many rows to run the slow attacks on, such as BiSR.")] = 12,
    as_json: AsJson = False,
) -> None:
    """Measure how much of the private text the server could read from a run's traffic.

    RUN is the folder of a run that was trained with --record.
    """
    from silotune.api.split_using import split_attack
    from silotune.cli import display, progress
    from silotune.report.split import attack_table, verdict

    with progress.shown(None):
        attacks = split_attack(run, searches=searches, on_stage=lambda stage: print(stage, file=sys.stderr))
    if as_json:
        print(attacks.model_dump_json(indent=2))
        return
    display._titled(attack_table(attacks))
    print(f"{verdict(attacks)}\n{attacks.guarantee}\nReport: {run / 'report.html'}")
    print(f"Scores: {run / 'attacks.json'}")


def _remote(server: str | None, ca: Path | None, token_file: Path | None, local: bool) -> list[str]:
    if local and (server or ca or token_file):
        raise InputError(
            "--local starts its own server. Leave out --server, --ca and --token-file, or leave out --local."
        )
    paths = {"server.ca": ca, "server.token_file": token_file}
    return as_overrides({"server.address": server} | {key: str(path.absolute()) for key, path in paths.items() if path})
