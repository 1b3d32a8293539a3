"""The protocol, as a faulty or unlucky client meets it."""

import datetime
import ipaddress
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from safetensors.torch import load_file, save_file

from silotune.api.split import split_serve
from silotune.errors import InputError, RunError
from silotune.schema.split import Remote
from silotune.split import trunk_pb2 as pb
from silotune.split import wire
from silotune.split.jobs import read_examples
from silotune.split.link import Link, SessionLostError
from silotune.split.server import Access
from silotune.split.step import accumulate, apply, micro_batches
from tests.split.rig import client_of, randomise, server, write_job

TOKENS = {"north": "n" * 20, "south": "s" * 20}
HIDDEN = torch.randn(2, 5, 32)


@pytest.fixture(scope="module")
def job(model_of, tmp_path_factory):
    return write_job(tmp_path_factory.mktemp("job"), model_of("gpt2"))


@pytest.fixture(scope="module")
def address(model_of, tmp_path_factory):
    with server(model_of("gpt2"), tmp_path_factory.mktemp("state"), Access(tokens=TOKENS), session_mb=8) as address:
        yield address


@pytest.fixture
def north(job, address):
    with client_of(job, address, token=TOKENS["north"]) as client:
        yield client


def raw_call(address, method, messages, token=TOKENS["north"], timeout=20):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        content = [each if isinstance(each, bytes) else each.SerializeToString() for each in messages]
        call = channel.stream_stream(f"/{wire.SERVICE}/{method}")
        replies = call(iter(content), timeout=timeout, metadata=[("authorization", f"Bearer {token}")])
        with pytest.raises(grpc.RpcError) as error:
            list(replies)
    return error.value.code(), error.value.details()


def test_bad_messages_get_a_status_and_the_session_carries_on(north, address):
    def header(**fields):
        usual = {"version": 1, "session": north.link._session, "dtype": pb.FLOAT32, "shape": [2, 5, 32]}
        return pb.Chunk(header=pb.Header(**usual | fields))

    def data(tensor):
        return pb.Chunk(data=tensor.numpy().tobytes())

    expected, good, invalid = north.link.forward(HIDDEN), data(HIDDEN), StatusCode.INVALID_ARGUMENT
    cases = [
        ("Forward", [b"\xff\xff\xff"], invalid, "trunk.proto"),
        ("Open", [b"\xff\xff\xff"], invalid, "trunk.proto"),
        ("Open", [pb.OpenRequest(version=1, run="../../up")], invalid, "hexadecimal"),
        ("Forward", [], invalid, "header"),
        ("Forward", [good], invalid, "header"),
        ("Forward", [header(), header()], invalid, "Only chunks of data"),
        ("Forward", [header(), data(HIDDEN[:1])], invalid, "640 bytes"),
        ("Forward", [header(), good, good], invalid, "more than"),
        ("Forward", [header(shape=[2, 10, 16]), good], invalid, "shape"),
        ("Forward", [header(shape=[0, 5, 32])], invalid, "shape"),
        ("Forward", [header(shape=[1, 999, 32])], invalid, "positions"),
        ("Forward", [header(dtype=7), good], invalid, "type"),
        ("Forward", [header(purpose=9), good], invalid, "purpose"),
        ("Forward", [header(), data(HIDDEN.where(HIDDEN > -1, torch.nan))], invalid, "NaN"),
        ("Download", [header(name="wte.weight")], invalid, "no tensor"),
        ("Forward", [header(version=2), good], StatusCode.FAILED_PRECONDITION, "version 2"),
        ("Forward", [header(session="0"), good], StatusCode.NOT_FOUND, "expired"),
        ("Forward", [header(shape=[2**31, 5, 32])], StatusCode.RESOURCE_EXHAUSTED, "micro_batch_size"),
        ("Forward", [header(), pb.Chunk(data=bytes(3 * wire.CHUNK))], StatusCode.RESOURCE_EXHAUSTED, "larger than"),
        ("Forward", [header(purpose=pb.TRAIN, step=3), good], StatusCode.ABORTED, "at step 0"),
        ("Forward", [header(purpose=pb.GENERATE, offset=4), good], StatusCode.ABORTED, "do not follow"),
        ("Backward", [header(), good], StatusCode.ABORTED, "no forward pass"),
    ]
    for method, messages, code, words in cases:
        status, details = raw_call(address, method, messages)
        assert (status, words in details) == (code, True), details
    assert raw_call(address, "Forward", [header(), good], timeout=None)[0] == invalid
    assert raw_call(address, "Forward", [header(), good], token="wrong")[0] == StatusCode.UNAUTHENTICATED
    assert raw_call(address, "Forward", [header(), good], token=TOKENS["south"])[0] == StatusCode.NOT_FOUND
    assert torch.equal(north.link.forward(HIDDEN), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_tensor_travels_in_chunks(dtype):
    tensor = torch.randn(3, 500, 400).to(dtype)
    chunks = list(wire.to_chunks(pb.Header(), tensor))
    assert len(chunks) > 2
    stream = iter(chunks)
    assert torch.equal(wire.read_tensor(wire.read_header(stream), stream, (3, 500, 400)), tensor)


def test_repeated_calls_are_applied_once(job, address):
    def train(repeats):
        with client_of(job, address, token=TOKENS["north"]) as client:
            link, replies = client.link, []
            for step in range(2):
                for number in range(2):
                    replies += [
                        link.forward(HIDDEN + number, pb.TRAIN, step=step, micro_batch=number)
                        for _ in range(repeats[number])
                    ][-1:]
                    replies += [link.backward(HIDDEN - number, step, number) for _ in range(repeats[number])][-1:]
                for _ in range(repeats[0]):
                    link.step(step, 2, 0.01)
            for offset in (0, 5, 10):
                replies += [link.forward(HIDDEN, pb.GENERATE, offset=offset) for _ in range(repeats[0])][-1:]
            return replies + [link.download(name, shape) for name, shape in client.trunk_shapes().items()]

    once = train([1, 1])
    assert not torch.equal(once[0], once[4])
    assert all(torch.equal(*pair) for pair in zip(once, train([3, 1]), strict=True))


def test_clients_at_once_train_as_each_would_alone(job, address):
    def train(name, barrier):
        with client_of(job, address, f"lora.rank={len(name) + (name == 'north')}", token=TOKENS[name]) as client:
            randomise(client)
            examples = read_examples(client.job).train
            for step in range(3):
                barrier.wait(30)
                accumulate(client, step, micro_batches(examples[4 * step : 4 * step + 4], 2))
                apply(client, step, 2, 1.0)
            return torch.cat([torch.from_numpy(value).flatten() for value in client.weights().values()])

    alone = [train(name, threading.Barrier(1)) for name in TOKENS]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(train, TOKENS, [threading.Barrier(2)] * 2))
    torch.testing.assert_close(together, alone)


def test_the_client_prepares_the_next_micro_batch_while_it_waits(north, monkeypatch):
    prepared, send, forward, overlapped = threading.Semaphore(0), north.send, north.link.forward, []

    def held_back(messages, purpose, step, micro_batch):
        if micro_batch == 0:
            overlapped.append(prepared.acquire(timeout=20) and prepared.acquire(timeout=20))
        return forward(messages, purpose, step=step, micro_batch=micro_batch)

    monkeypatch.setattr(north, "send", lambda layout: (send(layout), prepared.release())[0])
    monkeypatch.setattr(north.link, "forward", held_back)
    accumulate(north, 0, micro_batches(read_examples(north.job).train[:4], 2))
    assert overlapped == [True]


def test_another_model_cut_or_too_large_an_adapter_is_refused(job, address, model_of, tmp_path):
    other = shutil.copytree(model_of("gpt2"), tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    weights["transformer.h.1.ln_1.bias"] += 1e-3
    save_file(weights, tmp_path / "changed", {"format": "pt"})
    (tmp_path / "changed").replace(other / "model.safetensors")
    for override, words in [
        (f"model={other}", "FAILED_PRECONDITION.*model differs"),
        ("cut.back=0", "FAILED_PRECONDITION.*`cut.back` to at least 1"),
        ("lora.rank=1024", "RESOURCE_EXHAUSTED.*lora.rank"),
    ]:
        with pytest.raises(InputError, match=words), client_of(job, address, override, token=TOKENS["north"]):
            pass


def test_sessions_are_limited_and_idle_ones_expire(job, model_of, tmp_path):
    with server(model_of("gpt2"), tmp_path, sessions=1) as address, client_of(job, address) as first:
        with pytest.raises(InputError, match="RESOURCE_EXHAUSTED"), client_of(job, address, run="b" * 32):
            pass
        assert first.link.forward(HIDDEN).shape == HIDDEN.shape
    with server(model_of("gpt2"), tmp_path, sessions=1, idle_seconds=0.1) as address, client_of(job, address) as idle:
        time.sleep(0.3)
        with client_of(job, address, run="b" * 32), pytest.raises(SessionLostError, match="NOT_FOUND"):
            idle.link.forward(HIDDEN)


def test_the_health_service_needs_no_token(address):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        for name in ("", wire.SERVICE):
            stub, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest(service=name)
            for reply in (stub.Check(request, timeout=20), next(stub.Watch(request, timeout=20))):
                assert reply.status == reply.SERVING


@pytest.mark.parametrize("method", [f"/{wire.SERVICE}/Open", "/grpc.health.v1.Health/Check"])
def test_calls_that_stall_without_a_token_delay_no_session(job, address, method):
    ended = threading.Event()

    def silence():
        ended.wait(60)
        yield b""

    with (
        client_of(job, address, "server.deadline=10", token=TOKENS["north"]) as client,
        grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        stalled = [channel.stream_unary(method).future(silence(), timeout=60) for _ in range(40)]
        try:
            # The channel keeps its calls in order, so once this is refused, the server has all the others.
            with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
                channel.unary_unary("/no.Such/Method")(b"", timeout=20)
            assert client.link.forward(HIDDEN).shape == HIDDEN.shape
        finally:
            ended.set()
            for call in stalled:
                call.cancel()


def certificate(folder, name):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject, day = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)]), datetime.timedelta(1)
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem = serialization.Encoding.PEM
    (folder / f"{name}.pem").write_bytes(
        builder.add_extension(names, False).sign(key, hashes.SHA256()).public_bytes(pem)
    )
    (folder / f"{name}.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return {"cert": folder / f"{name}.pem", "key": folder / f"{name}.key"}


def test_tls_and_tokens(job, model_of, tmp_path):
    own, other = certificate(tmp_path, "own"), certificate(tmp_path, "other")
    (tmp_path / "clients.toml").write_text(f'[tokens]\nnorth = "{TOKENS["north"]}"')
    (tmp_path / "token").write_text(TOKENS["north"] + "\n")
    options = {"listen": "127.0.0.1:0", "state": tmp_path / "state", "clients": tmp_path / "clients.toml"}
    ca, token = f"server.ca={own['cert']}", f"server.token_file={tmp_path / 'token'}"
    with split_serve(model_of("gpt2"), **own, **options) as address:
        with client_of(job, address, ca, token) as client:
            assert client.link.forward(HIDDEN).shape == HIDDEN.shape
        for overrides, kind, words in [
            ([ca], InputError, "UNAUTHENTICATED"),
            ([token], RunError, "TLS"),
            ([token, f"server.ca={other['cert']}"], RunError, "certificate"),
        ]:
            with pytest.raises(kind, match=words), client_of(job, address, *overrides):
                pass
    with pytest.raises(InputError, match="not a certificate and its key"):
        split_serve(model_of("gpt2"), cert=own["cert"], key=other["key"], **options).__enter__()


@pytest.mark.parametrize("address", ["0.0.0.0:1", "[::]:1", "192.0.2.1:1", "localhost.example:1"])
def test_off_loopback_both_sides_insist_on_tls_and_a_token(address, monkeypatch):
    """Both refuse before they touch a socket."""
    monkeypatch.delattr(grpc, "insecure_channel")
    monkeypatch.delattr(grpc, "secure_channel")
    for lacking in ({}, {"tokens": TOKENS}, {"tls": (b"key", b"chain")}):
        with pytest.raises(InputError, match="needs TLS"):
            Access(address, **lacking)
    for ca, token in ((None, TOKENS["north"]), ("ca.pem", None)):
        with pytest.raises(InputError, match="needs TLS"):
            Link(Remote(address=address, ca=ca), token)
