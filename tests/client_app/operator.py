"""An operator who sends one site whatever they like."""

from flwr.app import Context, Message, RecordDict
from flwr.common.serde import message_to_proto

from silotune import load_job
from silotune.client_app.app import app
from silotune.privacy.ledger import Ledger
from silotune.protocol import wire
from silotune.runtime.grid import identity
from silotune.schema.messages import Reply, Request
from silotune.training.architecture import Architecture
from silotune.training.weights import initial_weights
from tests import jobs


class Operator:
    def __init__(self, folder, model, extra_rows=(), **site):
        self.folder, self.model = folder, model
        self.site = folder / "site.toml"
        if not self.site.exists():
            jobs.write_hospital(folder, "north", model, extra_rows, **site)
        self.ledger = Ledger(folder / "ledger.sqlite")

    def message(self, kind, job=None, edit=lambda weights: weights, **request):
        spec = load_job(jobs.write_remote_job(self.folder, self.model, ["north"], **job or {})).spec()
        good = load_job(jobs.write_remote_job(self.folder, self.model, ["north"]))
        arrays = wire.to_record(edit(initial_weights(Architecture.of(good), 0)))
        return Message(wire.pack(Request(**{"run": "a" * 32, "spec": spec, "round": 1} | request), arrays), 2, kind)

    def send(self, kind, node_config=None, **options):
        with identity():
            config = {"site": str(self.site)} if node_config is None else node_config
            reply = app(self.message(kind, **options), Context(1, 2, config, RecordDict(), {}))
        self.raw = message_to_proto(reply).SerializeToString()
        body, self.tensors = wire.unpack(reply.content, Reply)
        self.reply = body
        return body.answer

    def charged(self):
        return sum(event.steps for event in self.ledger.events("ward"))
