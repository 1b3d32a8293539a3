"""The ClientApp. A node names its site file with `--node-config 'site="/path/site.toml"'`."""

import logging
import sys
from collections.abc import Callable
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from silotune.client_app.replies import build_reply
from silotune.client_app.work import Result, Work
from silotune.schema.errors import RefusalError, SilotuneError
from silotune.schema.files import load_toml
from silotune.schema.messages import Failed, Refused, Request
from silotune.schema.site import Site
from silotune.strategies import wire
from silotune.training.architecture import Weights

log = logging.getLogger(__name__)

app = ClientApp()


@app.query()
def enrol(message: Message, context: Context) -> Message:
    return _respond(message, context, lambda work, _: work.enrol())


@app.train()
def train(message: Message, context: Context) -> Message:
    return _respond(message, context, Work.train)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    return _respond(message, context, Work.evaluate)


def _respond(message: Message, context: Context, do: Callable[[Work, Weights], Result]) -> Message:
    """Flower sends an escaping exception's text to the server, so none may escape."""
    name = None
    try:
        request, weights = _read(message)
        path = _site_file(request, context)
        site = load_toml(path, Site)
        name = site.name
        return build_reply(message, *do(Work(request, site, path.parent), weights))
    except RefusalError as refusal:
        log.info("Site '%s' refused a request: %s", name, refusal)
        return build_reply(message, Refused(site=name, rule=refusal.rule, reason=str(refusal)))
    except Exception as error:
        log.error("Site '%s' failed: %s", name, error, exc_info=not isinstance(error, SilotuneError))
        return build_reply(message, Failed())


def _read(message: Message) -> tuple[Request, Weights]:
    try:
        return wire.unpack(message.content, Request)
    except ValueError:
        raise RefusalError("format", "The request is malformed. Run the same Silotune version on both sides.") from None


def _site_file(request: Request, context: Context) -> Path:
    if "site" in context.node_config:
        return Path(str(context.node_config["site"]))
    if request.simulated_site and _in_simulation_engine():
        return Path(request.simulated_site)
    raise RefusalError(
        "site_file", "This node has no site file. Start it with --node-config 'site=\"/path/site.toml\"'."
    )


def _in_simulation_engine() -> bool:
    """Flower's engine runs ClientApps in Ray actors, on the operator's own files. A real SuperNode never does, even
    if it was given a `partition-id`."""
    ray = sys.modules.get("ray")
    return ray is not None and ray.is_initialized() and ray.get_runtime_context().get_actor_id() is not None
