from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Job(_message.Message):
    __slots__ = ("pipeline", "args", "whole_batches", "version", "loader")
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    ARGS_FIELD_NUMBER: _ClassVar[int]
    WHOLE_BATCHES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LOADER_FIELD_NUMBER: _ClassVar[int]
    pipeline: str
    args: str
    whole_batches: bool
    version: str
    loader: str
    def __init__(self, pipeline: _Optional[str] = ..., args: _Optional[str] = ..., whole_batches: _Optional[bool] = ..., version: _Optional[str] = ..., loader: _Optional[str] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("kind", "message")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        PIPELINE: _ClassVar[Failure.Kind]
        NOT_DETERMINISTIC: _ClassVar[Failure.Kind]
        TRANSIENT: _ClassVar[Failure.Kind]
    PIPELINE: Failure.Kind
    NOT_DETERMINISTIC: Failure.Kind
    TRANSIENT: Failure.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    kind: Failure.Kind
    message: str
    def __init__(self, kind: _Optional[_Union[Failure.Kind, str]] = ..., message: _Optional[str] = ...) -> None: ...

class OpenRequest(_message.Message):
    __slots__ = ("job", "omit_plan")
    JOB_FIELD_NUMBER: _ClassVar[int]
    OMIT_PLAN_FIELD_NUMBER: _ClassVar[int]
    job: Job
    omit_plan: bool
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ..., omit_plan: _Optional[bool] = ...) -> None: ...

class OpenReply(_message.Message):
    __slots__ = ("failure", "plan", "version", "other_versions", "probe_digest", "process_count")
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    OTHER_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    PROBE_DIGEST_FIELD_NUMBER: _ClassVar[int]
    PROCESS_COUNT_FIELD_NUMBER: _ClassVar[int]
    failure: Failure
    plan: bytes
    version: str
    other_versions: _containers.RepeatedScalarFieldContainer[str]
    probe_digest: int
    process_count: int
    def __init__(self, failure: _Optional[_Union[Failure, _Mapping]] = ..., plan: _Optional[bytes] = ..., version: _Optional[str] = ..., other_versions: _Optional[_Iterable[str]] = ..., probe_digest: _Optional[int] = ..., process_count: _Optional[int] = ...) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ("job", "draining", "wait_seconds")
    JOB_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    job: Job
    draining: bool
    wait_seconds: float
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ..., draining: _Optional[bool] = ..., wait_seconds: _Optional[float] = ...) -> None: ...

class WatchReply(_message.Message):
    __slots__ = ("draining",)
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    draining: bool
    def __init__(self, draining: _Optional[bool] = ...) -> None: ...

class CloseReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Progress(_message.Message):
    __slots__ = ("job", "step", "interval_seconds", "wait_seconds", "batch_count")
    JOB_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    INTERVAL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BATCH_COUNT_FIELD_NUMBER: _ClassVar[int]
    job: Job
    step: int
    interval_seconds: float
    wait_seconds: float
    batch_count: int
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ..., step: _Optional[int] = ..., interval_seconds: _Optional[float] = ..., wait_seconds: _Optional[float] = ..., batch_count: _Optional[int] = ...) -> None: ...

class ReportReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ("metrics", "operator_seconds", "front_cpu_seconds", "loaders")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class OperatorSecondsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    METRICS_FIELD_NUMBER: _ClassVar[int]
    OPERATOR_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FRONT_CPU_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOADERS_FIELD_NUMBER: _ClassVar[int]
    metrics: _containers.ScalarMap[str, float]
    operator_seconds: _containers.ScalarMap[str, float]
    front_cpu_seconds: float
    loaders: _containers.RepeatedCompositeFieldContainer[Progress]
    def __init__(self, metrics: _Optional[_Mapping[str, float]] = ..., operator_seconds: _Optional[_Mapping[str, float]] = ..., front_cpu_seconds: _Optional[float] = ..., loaders: _Optional[_Iterable[_Union[Progress, _Mapping]]] = ...) -> None: ...

class Block(_message.Message):
    __slots__ = ("source", "epoch", "index")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    source: int
    epoch: int
    index: int
    def __init__(self, source: _Optional[int] = ..., epoch: _Optional[int] = ..., index: _Optional[int] = ...) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("block", "failure", "element_count", "digest", "ragged_bytes_per_row", "drops", "wide_values", "lengths", "batch_row_counts", "batch_shape_indices", "side_inputs")
    class DropsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class WideValuesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class SideInputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    ELEMENT_COUNT_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    RAGGED_BYTES_PER_ROW_FIELD_NUMBER: _ClassVar[int]
    DROPS_FIELD_NUMBER: _ClassVar[int]
    WIDE_VALUES_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    BATCH_ROW_COUNTS_FIELD_NUMBER: _ClassVar[int]
    BATCH_SHAPE_INDICES_FIELD_NUMBER: _ClassVar[int]
    SIDE_INPUTS_FIELD_NUMBER: _ClassVar[int]
    block: Block
    failure: Failure
    element_count: int
    digest: int
    ragged_bytes_per_row: int
    drops: _containers.ScalarMap[str, int]
    wide_values: _containers.ScalarMap[str, str]
    lengths: _containers.RepeatedScalarFieldContainer[int]
    batch_row_counts: _containers.RepeatedScalarFieldContainer[int]
    batch_shape_indices: _containers.RepeatedScalarFieldContainer[int]
    side_inputs: _containers.ScalarMap[str, str]
    def __init__(self, block: _Optional[_Union[Block, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., element_count: _Optional[int] = ..., digest: _Optional[int] = ..., ragged_bytes_per_row: _Optional[int] = ..., drops: _Optional[_Mapping[str, int]] = ..., wide_values: _Optional[_Mapping[str, str]] = ..., lengths: _Optional[_Iterable[int]] = ..., batch_row_counts: _Optional[_Iterable[int]] = ..., batch_shape_indices: _Optional[_Iterable[int]] = ..., side_inputs: _Optional[_Mapping[str, str]] = ...) -> None: ...

class PrepareRequest(_message.Message):
    __slots__ = ("job", "required", "prefetch", "released")
    JOB_FIELD_NUMBER: _ClassVar[int]
    REQUIRED_FIELD_NUMBER: _ClassVar[int]
    PREFETCH_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    job: Job
    required: _containers.RepeatedCompositeFieldContainer[Block]
    prefetch: _containers.RepeatedCompositeFieldContainer[Block]
    released: _containers.RepeatedCompositeFieldContainer[Block]
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ..., required: _Optional[_Iterable[_Union[Block, _Mapping]]] = ..., prefetch: _Optional[_Iterable[_Union[Block, _Mapping]]] = ..., released: _Optional[_Iterable[_Union[Block, _Mapping]]] = ...) -> None: ...

class PrepareReply(_message.Message):
    __slots__ = ("manifests", "overdue", "backoff_seconds")
    MANIFESTS_FIELD_NUMBER: _ClassVar[int]
    OVERDUE_FIELD_NUMBER: _ClassVar[int]
    BACKOFF_SECONDS_FIELD_NUMBER: _ClassVar[int]
    manifests: _containers.RepeatedCompositeFieldContainer[Manifest]
    overdue: _containers.RepeatedCompositeFieldContainer[Block]
    backoff_seconds: float
    def __init__(self, manifests: _Optional[_Iterable[_Union[Manifest, _Mapping]]] = ..., overdue: _Optional[_Iterable[_Union[Block, _Mapping]]] = ..., backoff_seconds: _Optional[float] = ...) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("job", "blocks", "buffer_generation")
    class Rows(_message.Message):
        __slots__ = ("block", "digest", "rows")
        BLOCK_FIELD_NUMBER: _ClassVar[int]
        DIGEST_FIELD_NUMBER: _ClassVar[int]
        ROWS_FIELD_NUMBER: _ClassVar[int]
        block: Block
        digest: int
        rows: bytes
        def __init__(self, block: _Optional[_Union[Block, _Mapping]] = ..., digest: _Optional[int] = ..., rows: _Optional[bytes] = ...) -> None: ...
    JOB_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BUFFER_GENERATION_FIELD_NUMBER: _ClassVar[int]
    job: Job
    blocks: _containers.RepeatedCompositeFieldContainer[FetchRequest.Rows]
    buffer_generation: int
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ..., blocks: _Optional[_Iterable[_Union[FetchRequest.Rows, _Mapping]]] = ..., buffer_generation: _Optional[int] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...
