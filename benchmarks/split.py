"""A split client against unsplit training: memory, processor time, bytes and time for a step, on loopback.

Each arm, and the server, is a process of its own. The unsplit arm is stock PEFT on the same rows.
"""

import multiprocessing
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import meters
import peft
import torch
import transformers

from silotune.data.record import Example, Record
from silotune.schema.split import SplitJob
from silotune.split.client import Client
from silotune.split.guard import public_tokens
from silotune.split.link import Link
from silotune.split.step import accumulate, apply, micro_batches
from silotune.training import hardware, hub

ROWS, MICRO_BATCH, LENGTH = 8, 2, 32


def examples(job: SplitJob) -> list[Example]:
    ids = public_tokens(job.data.public, hub.load_tokenizer(job.model))[: ROWS * LENGTH].view(ROWS, LENGTH).tolist()
    return [Example(Record(at, str(at), label=at % 2), tuple(row)) for at, row in enumerate(ids)]


def timed(step: Callable[[], None], steps: int) -> dict[str, float]:
    wall, processor = time.perf_counter(), time.process_time()
    for _ in range(steps):
        step()
    return {"seconds": (time.perf_counter() - wall) / steps, "cpu_seconds": (time.process_time() - processor) / steps}


def memory(model: torch.nn.Module, idle: int) -> dict[str, float]:
    weights = sum(weight.nbytes for weight in model.parameters())
    return {"weights_mb": weights / 1e6, "peak_mb": (meters.resident_bytes("VmHWM") - idle) / 1e6}


def unsplit(job: SplitJob, steps: int) -> dict[str, float]:
    rows, idle = examples(job), meters.resident_bytes()
    hardware.keep_freed_memory()
    dtype, pad = hardware.choose_dtype(job.compute, torch.device("cpu")), hub.load_tokenizer(job.model).pad_token_id
    with hub.quiet():
        base = transformers.AutoModelForSequenceClassification.from_pretrained(job.model, dtype=dtype, pad_token_id=pad)
    config = peft.LoraConfig(task_type="SEQ_CLS", r=job.lora.rank, target_modules="all-linear")
    model = peft.get_peft_model(base, config, autocast_adapter_dtype=False).eval()
    adam = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 1e-4, fused=True)

    def step() -> None:
        for batch in micro_batches(rows, MICRO_BATCH):
            ids, labels = torch.tensor([row.ids for row in batch]), torch.tensor([row.record.label for row in batch])
            model(input_ids=ids, labels=labels, use_cache=False).loss.backward()
        adam.step()
        adam.zero_grad()

    step()
    return timed(step, steps) | memory(model, idle)


def split(job: SplitJob, steps: int) -> dict[str, float]:
    rows, idle, link, done = examples(job), meters.resident_bytes(), Link(job.server), iter(range(10**9))
    client = Client(job, link)
    client.open(uuid.uuid4().hex)

    def step() -> None:
        number, batches = next(done), micro_batches(rows, MICRO_BATCH)
        accumulate(client, number, batches)
        apply(client, number, len(batches), 0.1)

    step()
    overlapped = timed(step, steps)
    # One call at a time, so that what is left of a call's time, less the server's, is transport alone.
    client.job = job.model_copy(update={"server": job.server.model_copy(update={"overlap": False})})
    before, serial, after = link.traffic, timed(step, steps), link.traffic
    link.close()
    transport = (after.call_seconds - before.call_seconds - after.server_seconds + before.server_seconds) / steps
    return (
        overlapped
        | memory(client.layers.model, idle)
        | {
            "serial_seconds": serial["seconds"],
            "transport_share": transport / overlapped["seconds"],
            "traffic_mb": (after.bytes_up + after.bytes_down - before.bytes_up - before.bytes_down) / steps / 1e6,
        }
    )


def main() -> None:
    parser = meters.parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--cut", type=int, default=2, help="Layers that the client keeps at each end.")
    parser.add_argument("--steps", type=int, default=4)
    options, figures = parser.parse_args(), dict[str, Any]()
    public, cut = str(options.data_root / "wikitext2/valid.txt"), str(options.cut)
    with tempfile.TemporaryDirectory() as state:
        program = [sys.executable, "-c", "from silotune.cli.main import main; main()", "split", "serve", options.model]
        program += ["--listen", "127.0.0.1:0", "--front", cut, "--back", cut, "--state", state, "--device", "cpu"]
        with subprocess.Popen(program, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout is not None
                if not (line := server.stdout.readline()):
                    sys.exit("The server did not start.")
                for name, measure, mode in (
                    ("unsplit", unsplit, "none"),
                    ("split", split, "none"),
                    ("mixguard", split, "mixguard"),
                ):
                    job = SplitJob.model_validate(
                        {
                            "model": options.model,
                            "labels": ["no", "yes"],
                            "data": {"train": "", "public": public},
                            "cut": {"front": options.cut, "back": options.cut},
                            "defence": {"mode": mode},
                            "server": {"address": line.split()[-1]},
                            "compute": {"device": "cpu"},
                        }
                    )
                    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                        figures[name] = pool.submit(measure, job, options.steps).result()
            finally:
                server.terminate()

    machine = meters.machine(torch.device("cpu"))
    print(f"{options.model}, {ROWS} rows of {LENGTH} tokens a step. {machine}. Memory is above that of the libraries.")
    print(f"{'':16}", *(f"{name:>10}" for name in figures))
    for key in figures["mixguard"]:
        print(f"{key:16}", *(f"{arm[key]:10.3f}" if key in arm else f"{'-':>10}" for arm in figures.values()))
    meters.save(options.json, {"model": options.model, "machine": machine, "arms": figures})


if __name__ == "__main__":
    main()
