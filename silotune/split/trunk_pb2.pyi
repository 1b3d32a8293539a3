# mypy: disable-error-code="type-arg"
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Dtype(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DTYPE_UNSPECIFIED: _ClassVar[Dtype]
    FLOAT32: _ClassVar[Dtype]
    BFLOAT16: _ClassVar[Dtype]

class Purpose(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    INFER: _ClassVar[Purpose]
    TRAIN: _ClassVar[Purpose]
    GENERATE: _ClassVar[Purpose]
DTYPE_UNSPECIFIED: Dtype
FLOAT32: Dtype
BFLOAT16: Dtype
INFER: Purpose
TRAIN: Purpose
GENERATE: Purpose

class OpenRequest(_message.Message):
    __slots__ = ("version", "run", "model", "first", "stop", "full", "adapted", "rank", "scaling", "seed", "step", "digest")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    FULL_FIELD_NUMBER: _ClassVar[int]
    ADAPTED_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    SCALING_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    version: int
    run: str
    model: str
    first: int
    stop: int
    full: bool
    adapted: _containers.RepeatedScalarFieldContainer[str]
    rank: int
    scaling: float
    seed: int
    step: int
    digest: str
    def __init__(self, version: _Optional[int] = ..., run: _Optional[str] = ..., model: _Optional[str] = ..., first: _Optional[int] = ..., stop: _Optional[int] = ..., full: bool = ..., adapted: _Optional[_Iterable[str]] = ..., rank: _Optional[int] = ..., scaling: _Optional[float] = ..., seed: _Optional[int] = ..., step: _Optional[int] = ..., digest: _Optional[str] = ...) -> None: ...

class OpenReply(_message.Message):
    __slots__ = ("version", "session")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    version: int
    session: str
    def __init__(self, version: _Optional[int] = ..., session: _Optional[str] = ...) -> None: ...

class Header(_message.Message):
    __slots__ = ("version", "session", "purpose", "step", "micro_batch", "offset", "name", "dtype", "shape", "seconds")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    PURPOSE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    MICRO_BATCH_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    version: int
    session: str
    purpose: Purpose
    step: int
    micro_batch: int
    offset: int
    name: str
    dtype: Dtype
    shape: _containers.RepeatedScalarFieldContainer[int]
    seconds: float
    def __init__(self, version: _Optional[int] = ..., session: _Optional[str] = ..., purpose: _Optional[_Union[Purpose, str]] = ..., step: _Optional[int] = ..., micro_batch: _Optional[int] = ..., offset: _Optional[int] = ..., name: _Optional[str] = ..., dtype: _Optional[_Union[Dtype, str]] = ..., shape: _Optional[_Iterable[int]] = ..., seconds: _Optional[float] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("header", "data")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    header: Header
    data: bytes
    def __init__(self, header: _Optional[_Union[Header, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class StepRequest(_message.Message):
    __slots__ = ("version", "session", "step", "micro_batches", "learning_rate")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    MICRO_BATCHES_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    version: int
    session: str
    step: int
    micro_batches: int
    learning_rate: float
    def __init__(self, version: _Optional[int] = ..., session: _Optional[str] = ..., step: _Optional[int] = ..., micro_batches: _Optional[int] = ..., learning_rate: _Optional[float] = ...) -> None: ...

class SaveRequest(_message.Message):
    __slots__ = ("version", "session", "step", "keep")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    version: int
    session: str
    step: int
    keep: int
    def __init__(self, version: _Optional[int] = ..., session: _Optional[str] = ..., step: _Optional[int] = ..., keep: _Optional[int] = ...) -> None: ...

class SaveReply(_message.Message):
    __slots__ = ("version", "digest")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    version: int
    digest: str
    def __init__(self, version: _Optional[int] = ..., digest: _Optional[str] = ...) -> None: ...

class CloseRequest(_message.Message):
    __slots__ = ("version", "session", "forget")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    FORGET_FIELD_NUMBER: _ClassVar[int]
    version: int
    session: str
    forget: bool
    def __init__(self, version: _Optional[int] = ..., session: _Optional[str] = ..., forget: bool = ...) -> None: ...

class Done(_message.Message):
    __slots__ = ("version", "seconds")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    version: int
    seconds: float
    def __init__(self, version: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...
