"""Requests, replies and tensors as Flower records."""

from typing import TypeVar

import numpy as np
import safetensors.numpy
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import BaseModel

from silotune.training.architecture import Weights

Body = TypeVar("Body", bound=BaseModel)

DELIVER = "deliver"
"""The action of the query that brings a site the final adapter."""

BODY, TENSORS = "silotune", "arrays"
"""The names of a message's two records."""

_BUNDLE = "safetensors"


def pack(body: BaseModel, tensors: ArrayRecord | None = None) -> RecordDict:
    content = RecordDict({BODY: ConfigRecord({"json": body.model_dump_json()})})
    if tensors is not None:
        content[TENSORS] = tensors
    return content


def unpack(content: RecordDict, schema: type[Body]) -> tuple[Body, Weights]:
    """Raises `ValueError` for whatever is malformed. The other side may be anyone."""
    try:
        tensors = to_weights(content.array_records.get(TENSORS, ArrayRecord()))
    except Exception as error:
        raise ValueError("not a Silotune message") from error
    return body(content, schema), tensors


def body(content: RecordDict, schema: type[Body]) -> Body:
    text = content.config_records.get(BODY, ConfigRecord()).get("json")
    return schema.model_validate_json(text if isinstance(text, str) else "")


def to_record(weights: Weights) -> ArrayRecord:
    return ArrayRecord({name: Array(np.ascontiguousarray(value)) for name, value in weights.items()})


def bundle(weights: Weights) -> ArrayRecord:
    """For the network. Flower makes two calls for each array at each hop, which for hundreds takes minutes."""
    return as_bundle(safetensors.numpy.save({name: np.ascontiguousarray(value) for name, value in weights.items()}))


def as_bundle(data: bytes) -> ArrayRecord:
    return ArrayRecord({_BUNDLE: Array(dtype="uint8", shape=(len(data),), stype=_BUNDLE, data=data)})


def bundled_bytes(content: RecordDict) -> bytes | None:
    record = content.array_records.get(TENSORS, ArrayRecord())
    return record[_BUNDLE].data if _BUNDLE in record else None


def to_weights(record: ArrayRecord) -> Weights:
    if _BUNDLE in record:
        return safetensors.numpy.load(record[_BUNDLE].data)
    return {name: array.numpy() for name, array in record.items()}


def tensor_bytes(content: RecordDict) -> int:
    return sum(len(array.data) for record in content.array_records.values() for array in record.values())
