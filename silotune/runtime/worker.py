"""A long-lived process that takes a SuperNode's place, and answers every message with the installed ClientApp.

A stock SuperNode asks for a message every three seconds, installs the bundle that comes with it, and runs that in a new
process. Here the bundle is never fetched, and the model stays loaded.
"""

import argparse
import logging
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from flwr.app import Context, Message, RecordDict

from silotune.errors import InputError
from silotune.io.logs import printable
from silotune.privacy.keys import node_key
from silotune.runtime.connection import Node, online
from silotune.schema.deployment import WorkerReport
from silotune.schema.site import Connection

log = logging.getLogger("silotune.worker")


def serve(node: Node, site: Path) -> None:
    # These take many seconds to import, which a node that the SuperLink turns away should not spend at each restart.
    from silotune.client_app.app import HANDLED, app, decline
    from silotune.client_app.dataset import keeping_data

    def answer(message: Message) -> Message:
        about = message.metadata
        log.info("%s", printable(f"Run {about.run_id}, round {about.group_id}: {about.message_type}")[:200])
        context = Context(about.run_id, node.id, {"site": str(site)}, RecordDict(), {})
        return (app if about.message_type in HANDLED and message.has_content() else decline)(message, context)

    log.info("The worker is ready.")
    with keeping_data():
        node.serve(answer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--site", "--ca", "--keys"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--address", required=True)
    parser.add_argument("--report-to", type=int, required=True, help="The descriptor of the supervisor's pipe.")
    parser.add_argument("--always-proxied", action="store_true", help="NO_PROXY does not exempt the gateway.")
    given = parser.parse_args()
    logging.basicConfig(format="%(levelname)s: %(message)s", level=logging.WARNING, force=True)
    logging.getLogger("silotune").setLevel(logging.INFO)
    logging.getLogger("flwr").propagate = False
    # The session sends the first of these when the key is revoked. Unwinding takes the node offline.
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, lambda *_: sys.exit())

    def report(what: WorkerReport) -> None:
        with suppress(OSError):
            os.write(given.report_to, what.model_dump_json().encode() + b"\n")

    # The proxy's address may hold a password, so it is not on the command line.
    connection = Connection(address=given.address, proxy=os.environ["HTTPS_PROXY"] if given.always_proxied else None)
    try:
        with online(connection, given.ca, node_key(given.keys), report) as node:
            serve(node, given.site)
    except InputError as error:
        report(WorkerReport(node=None, cause=str(error)))
        sys.exit(f"ERROR: {error}")


if __name__ == "__main__":
    main()
