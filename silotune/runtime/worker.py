"""A long-lived process that answers a SuperNode's tasks with the installed ClientApp.

Flower's own executor installs the bundle that comes with each task, and runs it in a new process. Here the bundle is
never unpacked, and the model stays loaded. `python -m silotune.runtime.worker SITE_FILE ADDRESS SECRET_FILE`.
"""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
from flwr.app import Context, Message, RecordDict
from flwr.common.constant import SubStatus
from flwr.common.serde import message_from_proto
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.node_pb2 import Node
from flwr.proto.runtime_pb2 import (
    AcquireTaskRequest,
    PullAppMessagesRequest,
    PullTaskInputRequest,
    PushTaskOutputRequest,
    SendTaskHeartbeatRequest,
)
from flwr.supercore.constant import TaskType
from flwr.supercore.inflatable.inflatable_protobuf_utils import (
    make_confirm_message_received_fn_protobuf,
    make_pull_object_fn_protobuf,
)
from flwr.supercore.inflatable.inflatable_utils import pull_and_inflate_object_from_tree
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.runtime.run_clientapp import push_message

from silotune.client_app.app import HANDLED, app, decline
from silotune.client_app.dataset import keeping_data
from silotune.io.logs import trace

log = logging.getLogger("silotune.worker")

_POLL, _HEARTBEAT = 0.2, 10.0


def serve(site: Path, address: str, secret: bytes) -> None:
    signer = SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods={"/flwr.proto.Runtime/AcquireTask"})
    # A SuperNode waits for ever on a task that nobody takes, so those of other types are taken too, and declined.
    request = AcquireTaskRequest(supported_task_types=list(TaskType))
    log.info("The worker is ready.")
    with closing(RuntimeHttpClient(f"http://{address}", interceptors=[signer])) as client, keeping_data():
        while True:
            try:
                found = client.AcquireTask(request)
                if found.token:
                    _answer(site, address, found.token, found.task.type == TaskType.CLIENT_APP)
                time.sleep(_POLL)
            except httpx.ConnectError:
                time.sleep(1.0)
            except httpx.HTTPError as error:
                log.warning("The SuperNode gave up a task, or stopped: %s", type(error).__name__)
                time.sleep(1.0)


def _answer(site: Path, address: str, token: str, for_client_app: bool) -> None:
    client = RuntimeHttpClient(f"http://{address}", interceptors=[RuntimeTokenHttpInterceptor(token)])
    with closing(client), _beating(client):
        task = client.PullTaskInput(PullTaskInputRequest())
        run, node = task.run.run_id, task.context.node_id
        TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = task.task_id, run, node
        context = Context(run, node, {"site": str(site)}, RecordDict(), {})
        # The SuperNode makes the task a moment before it stores the message.
        while not (pulled := client.PullMessages(PullAppMessagesRequest())).messages_list:
            time.sleep(_POLL)
        message = _whole(client, context, message_from_proto(pulled.messages_list[0]), pulled.message_object_trees[0])
        ours = for_client_app and message.metadata.message_type in HANDLED and message.has_content()
        push_message(client, app(message, context) if ours else decline(message, context), context)
        client.PushTaskOutput(PushTaskOutputRequest(sub_status=SubStatus.COMPLETED))


def _whole(client: RuntimeHttpClient, context: Context, bare: Message, tree: ObjectTree) -> Message:
    """The message with its content; or without, and so to be refused, if that is malformed."""
    node = Node(node_id=context.node_id)
    try:
        message = pull_and_inflate_object_from_tree(
            tree,
            make_pull_object_fn_protobuf(client.PullObject, node, context.run_id),
            make_confirm_message_received_fn_protobuf(client.ConfirmMessageReceived, node, context.run_id),
            return_type=Message,
        )
    except httpx.HTTPError:
        raise
    except Exception as error:
        log.warning("A message's content cannot be read: %s", trace(error))
        return bare
    message.metadata.__dict__["_message_id"] = tree.object_id
    return message


@contextmanager
def _beating(client: RuntimeHttpClient) -> Iterator[None]:
    """Without heartbeats the SuperNode takes a task for crashed."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(_HEARTBEAT):
            with suppress(httpx.HTTPError):
                client.SendTaskHeartbeat(SendTaskHeartbeatRequest())

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


if __name__ == "__main__":
    logging.basicConfig(format="%(levelname)s: %(message)s", level=logging.WARNING, force=True)
    logging.getLogger("silotune").setLevel(logging.INFO)
    serve(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]).read_bytes())
