"""Pipelines: what to read, and what to do to it. Import it as `fp`."""

from feedline.pipeline import recipes
from feedline.pipeline.combine import mix, sample
from feedline.pipeline.file_sources import (
    read_array_record,
    read_arrow,
    read_images,
    read_megatron,
    read_parquet,
    read_tfds,
    read_tfrecord,
    read_tokens,
    read_webdataset,
)
from feedline.pipeline.pipeline import Pipeline
from feedline.pipeline.python_sources import (
    from_items,
    from_reader,
    from_shards,
    from_tf_data,
    range,
)
from feedline.pipeline.text_sources import read_csv, read_jsonl, read_text
from feedline.protocol.errors import PipelineError

__all__ = [
    "Pipeline",
    "PipelineError",
    "from_items",
    "from_reader",
    "from_shards",
    "from_tf_data",
    "mix",
    "range",
    "read_array_record",
    "read_arrow",
    "read_csv",
    "read_images",
    "read_jsonl",
    "read_megatron",
    "read_parquet",
    "read_text",
    "read_tfds",
    "read_tfrecord",
    "read_tokens",
    "read_webdataset",
    "recipes",
    "sample",
]
