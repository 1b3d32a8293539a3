"""The ClientApp. A node names its site file with `--node-config 'site="/path/site.toml"'`."""

import logging
from collections.abc import Callable
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from pydantic import BaseModel, Field

from silotune import __version__
from silotune.client_app.embedded import STORAGE_ERRORS, stops_the_run
from silotune.client_app.engine import in_simulation_engine
from silotune.client_app.handler import RequestHandler
from silotune.client_app.replies import Result, build_reply, refusal, unlogged
from silotune.errors import RefusalError, RunError, SilotuneError
from silotune.io.files import load_toml
from silotune.io.logs import trace
from silotune.privacy.flood import FLOOD, NOTICE, is_flooded
from silotune.privacy.outbound_log import OutboundLog
from silotune.protocol import wire
from silotune.schema.messages import Failed, Refused, Request
from silotune.schema.site import Site
from silotune.training.architecture import Weights

log = logging.getLogger(__name__)

app = ClientApp()

HANDLED = ("query", "train", "evaluate", f"query.{wire.DELIVER}")


@app.query()
def enrol(message: Message, context: Context) -> Message:
    return _respond(message, context, lambda handler, _: handler.enrol(), dry_run=True)


@app.train()
def train(message: Message, context: Context) -> Message:
    return _respond(message, context, RequestHandler.train)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    return _respond(message, context, RequestHandler.evaluate)


@app.query(wire.DELIVER)
def receive(message: Message, context: Context) -> Message:
    return _respond(message, context, RequestHandler.receive)


def decline(message: Message, context: Context) -> Message:
    """The answer to a task or a message of any other type."""
    return _respond(message, context, None)


def _respond(
    message: Message, context: Context, do: Callable[[RequestHandler, Weights], Result] | None, *, dry_run: bool = False
) -> Message:
    """Flower sends an escaping exception's text to the server, so none may escape."""
    try:
        path = _site_file(message, context)
        site = load_toml(path, Site)
        outbound = OutboundLog.of(site, path.parent)
    except RefusalError as cause:
        return unlogged(message, refusal(None, cause).answer)
    except Exception:
        # The cause may quote a line of the file, and so a proxy's password or a secret seed.
        log.error("The site file cannot be used. `silotune site check` says why.")
        return unlogged(message, Failed())
    request = None
    try:
        # Only a site with a connection has an operator who is someone else.
        if site.connection and is_flooded(outbound):
            return unlogged(message, Refused(site=site.name, rule=FLOOD, reason=NOTICE))
        if do is None:
            raise RefusalError("task", "This site runs only Silotune's own ClientApp. Send it a Silotune job.")
        request, weights = _read(message)
        result = do(RequestHandler(request, site, path.parent, dry_run=dry_run), weights)
    except RefusalError as cause:
        log.log(logging.ERROR if cause.rule == "ledger" else logging.INFO, "Site '%s' refused: %s", site.name, cause)
        result = refusal(site.name, cause)
    except Exception as error:
        if stops_the_run(error):
            raise
        said = error if isinstance(error, SilotuneError) else trace(error)
        explained = isinstance(error, (*STORAGE_ERRORS, RunError))
        log.error("Site '%s' failed: %s", site.name, said, exc_info=site.log_causes and not explained)
        result = Result(Failed())
    return build_reply(message, request, result, site.name, outbound)


class _Version(BaseModel):
    """All that a request of any version has in common."""

    release: str = Field(pattern=r"^\d{1,4}\.\d{1,4}[\w.+-]{0,32}$")


def _read(message: Message) -> tuple[Request, Weights]:
    try:
        theirs = wire.body(message.content, _Version).release
        if theirs.split(".")[:2] != __version__.split(".")[:2]:
            raise RefusalError(
                "version", f"The server runs Silotune {theirs}, and this site {__version__}. Upgrade the older one."
            )
        return wire.unpack(message.content, Request)
    except ValueError:
        raise RefusalError("format", "The request is malformed. Run the same Silotune version on both sides.") from None


def _site_file(message: Message, context: Context) -> Path:
    if "site" in context.node_config:
        return Path(str(context.node_config["site"]))
    if in_simulation_engine() and (simulated := _read(message)[0].simulated_site):
        return Path(simulated)
    raise RefusalError(
        "site_file", "This node has no site file. Start it with --node-config 'site=\"/path/site.toml\"'."
    )
