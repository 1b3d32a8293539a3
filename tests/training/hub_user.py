"""Run as a script, since the Hub's client reads its address once: uses models of a mock hub, and keeps notes."""

import json
import os
import sys
import threading
from pathlib import Path

from tests.training import mock_hub

root, results, elsewhere = Path(sys.argv[1]), {}, []


def only_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        elsewhere.append(arguments[0])
        raise OSError("only the mock hub may be contacted")


def use(server):
    import silotune
    from silotune.eval.toxicity import load_toxicity
    from silotune.training.identity import backbone_digest
    from tests import jobs
    from tests.training import rig

    def step(name, action):
        server.requests.clear()
        try:
            value = action()
        except silotune.InputError as error:
            value = str(error)
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.current_thread():
                thread.join()
        results[name] = {"value": value, "requests": list(server.requests)}

    def whole_job(model):
        run = silotune.run(jobs.write_job(root, model, ["north"], 4, rounds=1), out=root / "run")
        silotune.export(run.folder, root / "merged", merged=True)
        return [len(silotune.predict(run.folder, ["mild"])), backbone_digest(model)]

    def loaded(model, **compute):
        backbone = rig.learner(model, "generation", compute=compute).backbone
        return [backbone.model.use_kernels, float(backbone.model.get_input_embeddings().weight.sum())]

    def updated_meanwhile():
        before = loaded("lab/moving")
        server.commits["lab/moving"].append(root / "newer")
        return [before == loaded("lab/moving"), backbone_digest("lab/moving")]

    step("pickled", lambda: whole_job("lab/pickled"))
    # As where the user has asked for kernels, or the variable is set for other programs.
    os.environ["USE_HUB_KERNELS"] = "YES"
    step("quantised", lambda: loaded("lab/causal", quantize="4bit"))
    step("kernel-named", lambda: loaded("lab/kernel-named"))
    step("adapter", lambda: loaded("lab/adapter"))
    step("moving", updated_meanwhile)
    step("absent", lambda: loaded("lab/absent"))
    step("gated", lambda: loaded("lab/gated"))
    os.environ["HF_TOKEN"] = mock_hub.TOKEN
    step("logged-in", lambda: loaded("lab/gated"))
    for name in ("alone", "with-encoder", "with-cache"):
        step(
            f"detoxify-{name}",
            lambda name=name: load_toxicity("detoxify", str(root / name / "a.ckpt"), "", "cpu")(["a"]),
        )


sys.addaudithook(only_loopback)
folders = {name: [root / name] for name in ("pickled", "causal", "kernel-named", "adapter")}
folders |= {"moving": [root / "causal"], "gated": [root / "causal"]}
with mock_hub.serving({f"lab/{name}": commits for name, commits in folders.items()}) as hub:
    os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.server_port}"
    use(hub)
(root / "results.json").write_text(json.dumps(results | {"elsewhere": elsewhere}))
