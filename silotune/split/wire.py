"""Tensors as chunks of raw bytes, and the checks on them. Both sides use it, and neither trusts the other."""

import ipaddress
import math
from collections.abc import Iterator

import grpc
import torch

from silotune.errors import InputError
from silotune.split import trunk_pb2 as pb

VERSION = 1
SERVICE = "silotune.split.v1.Trunk"
CHUNK = 1 << 20
OPTIONS = (("grpc.max_receive_message_length", CHUNK + 4096),)

_DTYPES = {pb.FLOAT32: torch.float32, pb.BFLOAT16: torch.bfloat16}


class StatusError(Exception):
    """A call ends with this gRPC status."""

    def __init__(self, code: grpc.StatusCode, reason: str) -> None:
        super().__init__(reason)
        self.code = code


def invalid(reason: str) -> StatusError:
    return StatusError(grpc.StatusCode.INVALID_ARGUMENT, reason)


def check_version(version: int) -> None:
    if version != VERSION:
        raise StatusError(
            grpc.StatusCode.FAILED_PRECONDITION,
            f"A message has protocol version {version}, not {VERSION}. Install the same Silotune on both sides.",
        )


def to_chunks(header: pb.Header, tensor: torch.Tensor | None = None) -> Iterator[pb.Chunk]:
    first = pb.Chunk(header=header)
    first.header.version = VERSION
    if tensor is None:
        yield first
        return
    first.header.dtype = next(code for code, dtype in _DTYPES.items() if dtype == tensor.dtype)
    first.header.shape[:] = tensor.shape
    yield first
    raw = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    for start in range(0, len(raw), CHUNK):
        yield pb.Chunk(data=raw[start : start + CHUNK].tobytes())


def read_header(chunks: Iterator[pb.Chunk]) -> pb.Header:
    first = next(chunks, None)
    if first is None or not first.HasField("header"):
        raise invalid("A stream must begin with a header.")
    check_version(first.header.version)
    return first.header


def read_tensor(header: pb.Header, chunks: Iterator[pb.Chunk], shape: tuple[int, ...]) -> torch.Tensor:
    """The caller has decided that it can afford `shape`. Nothing is allocated on the sender's word alone."""
    if tuple(header.shape) != shape:
        raise invalid(f"The tensor has shape {tuple(header.shape[:8])}, but {shape} is expected.")
    if header.dtype not in _DTYPES:
        raise invalid("A tensor must be of type float32 or bfloat16.")
    dtype = _DTYPES[header.dtype]
    size, raw = math.prod(shape) * dtype.itemsize, bytearray()
    for chunk in chunks:
        if not chunk.data:
            raise invalid("Only chunks of data may follow the header.")
        if len(raw) + len(chunk.data) > size:
            raise invalid(f"The tensor has more than the {size:,} bytes of its shape and type.")
        raw += chunk.data
    if len(raw) < size:
        raise invalid(f"The tensor has {len(raw):,} bytes, but its shape and type take {size:,}.")
    tensor = torch.frombuffer(raw, dtype=dtype).view(shape)
    if not all(bound.isfinite() for bound in tensor.aminmax()):
        raise invalid("The tensor holds NaN or infinity. If training diverged, lower `training.learning_rate`.")
    return tensor


def is_loopback(address: str) -> bool:
    """Whether HOST:PORT stays on this machine. No name is looked up, so only `localhost` counts among names."""
    host, _, port = address.rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    plain = host and (bracketed or ":" not in host) and "/" not in host
    if not (plain and port.isascii() and port.isdigit() and int(port) < 2**16):
        raise InputError(f"The address '{address}' is not of the form HOST:PORT, such as 127.0.0.1:50051.")
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
