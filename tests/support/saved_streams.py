"""Streams whose saved states every later release must resume. Add streams, but change none.

Together they use every source, operator and order node, with arguments that are not the defaults,
so that each stored name is part of a fingerprint. save_states.py saves their states.
"""

import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from feedline import pipeline as fp
from respelled_streams import build_respelled
from saved_data import make_record

__all__ = ["build_respelled"]  # Served from here too.


class Stream(NamedTuple):
    build: Callable[[str], fp.Pipeline]  # Takes the data directory.
    batch_size: int | None = 16
    saved_step: int = 4
    following_steps: int = 5
    needs_tensorflow: bool = False


def build_stream(name: str, directory: str) -> fp.Pipeline:
    return STREAMS[name].build(directory)


def jitter(record, rng):
    return {"id": record, "noise": np.int32(rng.integers(1000))}


def add_noise(row, rng):
    return {**row, "noise": np.int32(rng.integers(1000))}


def get_remainder(row):
    return row["id"] % 3


def generate_shard(shard=0, epoch=0):
    return ({"id": 100 * epoch + 10 * shard + k} for k in range(9))


def build_tf_shard(shard, epoch):
    import tensorflow as tf

    return tf.data.Dataset.range(10 * shard, 10 * shard + 9).shuffle(9).map(lambda k: {"id": k})


class Squares:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return {"id": index * index}


def read_shards(root, **options):
    return fp.read_jsonl(f"{root}/*.jsonl", **options)


def read_records(root, *fields):
    """Returns `fields` of the 40 records under `root`, in several blocks."""
    return fp.read_jsonl(f"{root}/records", block_bytes=1000).select(*fields or ["id"])


def read_many_files(root):
    return fp.read_jsonl(f"{root}/many", block_bytes=30)


def make_items(count=40, start=0, block_size=7):
    return fp.from_items([{"id": start + k} for k in range(count)], block_size=block_size)


def read_sequential_and_shuffled(read, *arguments, small_blocks, **options):
    """Each epoch has the source with default blocks, and then shuffled with `small_blocks`."""
    shuffled = read(*arguments, **options, **small_blocks).shuffle(seed=5)
    return read(*arguments, **options).concat(shuffled).repeat()


def define_file_stream(read, path, *arguments, small_blocks=None, **options):
    small_blocks = small_blocks or {"block_bytes": 300}
    return Stream(
        lambda root: read_sequential_and_shuffled(
            read, f"{root}/{path}", *arguments, small_blocks=small_blocks, **options
        )
    )


def define_operator_stream(apply, *fields, batch_size=16):
    """Returns a Stream that runs `apply(rows, root)` on each shuffled epoch of the records."""
    return Stream(
        lambda root: apply(read_records(root, *fields).shuffle(seed=6), root).repeat(),
        batch_size,
        *((4, 5) if batch_size else (7, 12)),
    )


def define_image_stream(apply):
    return Stream(
        lambda root: apply(fp.read_images(f"{root}/images", block_size=4).shuffle(seed=7)).repeat(),
        batch_size=4,
        saved_step=2,
        following_steps=2,
    )


def build_packed(root):
    rows = read_shards(root, block_bytes=1000).select("tokens").shuffle(seed=3).repeat()
    return rows.pack("tokens", 8).next_token("tokens")


def build_mixed(root):
    items = fp.from_items([{"id": -k} for k in range(50)])
    inputs = {"files": read_shards(root).select("id"), "items": items}
    inputs = {name: rows.shuffle(seed=4).repeat() for name, rows in inputs.items()}
    return fp.mix(inputs, weights={"files": 0.7, "items": 0.3})


def mix_files_and_items(root, weights, **options):
    files, items = read_many_files(root).shuffle(seed=8), make_items(start=1000).shuffle(seed=9)
    return fp.mix({"files": files.repeat(), "items": items.repeat()}, weights, **options)


def mix_finite_inputs(root, when_exhausted):
    inputs = {"a": read_records(root), "b": make_items(25, 100), "c": make_items(60, 200)}
    return fp.mix(inputs, {"a": 1, "b": 1, "c": 1}, when_exhausted=when_exhausted)


def build_random_mix(root):
    inputs = {"a": read_records(root), "b": make_items(start=100)}
    inputs = {
        name: rows.random_map(add_noise, seed=seed).repeat()
        for seed, (name, rows) in enumerate(inputs.items(), 11)
    }
    return fp.mix(inputs, {"a": 2, "b": 1})


def build_sample(root):
    inputs = {"a": make_items(), "b": make_items(30, 100), "c": make_items(20, 200)}
    return fp.sample(inputs, fractions={"a": 0.5}, caps={"b": 25}, total=50, seed=3).repeat()


def read_tfds(root, name, **options):
    return fp.read_tfds(name, "train", data_dir=root, **options)


def get_sentencepiece_path(root):
    return f"{root}/sentencepiece/spiece.model"


_LATE_STEP = {"batch_size": 3, "saved_step": 1111, "following_steps": 4}
_SMALL_BLOCKS = {"block_size": 7}
_FEATURES = {"id": int, "text": str, "tokens": list[int]}
_BUCKETS = {
    "max_length": 10,
    "max_tokens": 32,
    "max_shapes": 3,
    "multiple_of": 2,
    "batch_multiple_of": 2,
    "sort": True,
    "shuffle": False,
    "seed": 3,
    "buffer_size": 24,
    "drop_last": True,
    "too_long": "truncate",
}
_CROP = {"scale": (0.3, 0.9), "ratio": (0.5, 2.0), "seed": 2}

_SOURCES = {
    "range": Stream(
        lambda _: read_sequential_and_shuffled(fp.range, 5, 125, 3, small_blocks=_SMALL_BLOCKS)
    ),
    "from_items_list": Stream(
        lambda _: read_sequential_and_shuffled(
            fp.from_items, list(map(make_record, range(40))), small_blocks=_SMALL_BLOCKS
        )
    ),
    "from_items_array": Stream(
        lambda _: read_sequential_and_shuffled(
            fp.from_items, np.arange(80).reshape(40, 2), small_blocks=_SMALL_BLOCKS
        )
    ),
    "from_items_arrays": Stream(
        lambda _: read_sequential_and_shuffled(
            fp.from_items,
            [{"tokens": np.arange(k, k + 1 + k % 3)} for k in range(40)],
            small_blocks=_SMALL_BLOCKS,
        )
    ),
    "from_items_dataset": Stream(
        lambda _: read_sequential_and_shuffled(fp.from_items, Squares(), small_blocks=_SMALL_BLOCKS)
    ),
    "from_shards": Stream(
        lambda _: read_sequential_and_shuffled(fp.from_shards, generate_shard, 4, small_blocks={})
    ),
    "from_reader": Stream(
        lambda _: read_sequential_and_shuffled(fp.from_reader, generate_shard, small_blocks={})
    ),
    "from_tf_data": Stream(
        lambda _: fp.from_tf_data(build_tf_shard, 4).repeat(), needs_tensorflow=True
    ),
    "jsonl": define_file_stream(fp.read_jsonl, "records"),
    "jsonl_compressed": define_file_stream(
        fp.read_jsonl, "compressed", small_blocks={"block_bytes": 150}
    ),
    "jsonl_corrupt": define_file_stream(
        fp.read_jsonl, "corrupt.json", on_error="skip", max_errors=3
    )._replace(saved_step=2),
    "text": define_file_stream(fp.read_text, "lines.txt*", small_blocks={"block_bytes": 150}),
    "csv": define_file_stream(fp.read_csv, "table.csv*", small_blocks={"block_bytes": 150}),
    "csv_options": define_file_stream(
        fp.read_csv,
        "headerless.csv",
        names=["id", "score", "text"],
        columns=["id", "text"],
        types={"id": float},
        delimiter=";",
        quote="'",
    ),
    "parquet": define_file_stream(fp.read_parquet, "table.parquet"),
    "parquet_columns": define_file_stream(fp.read_parquet, "table.parquet", columns=["tokens"]),
    "arrow_file": define_file_stream(fp.read_arrow, "file.arrow", small_blocks=_SMALL_BLOCKS),
    "arrow_stream": define_file_stream(
        fp.read_arrow, "stream.arrow", small_blocks=_SMALL_BLOCKS, columns=["id"]
    ),
    "tfrecord": define_file_stream(fp.read_tfrecord, "examples.tfrecord"),
    "tfrecord_compressed": define_file_stream(
        fp.read_tfrecord, "compressed.tfrecord.*", features=_FEATURES
    ),
    "tfrecord_raw": define_file_stream(fp.read_tfrecord, "raw.tfrecord", raw=True),
    "tfrecord_raw_array": define_file_stream(fp.read_tfrecord, "raw.tfrecord", raw=np.uint16),
    "array_record": define_file_stream(
        fp.read_array_record,
        "examples.array_record",
        small_blocks=_SMALL_BLOCKS,
        features=_FEATURES,
    ),
    "tfds_tfrecord": define_file_stream(read_tfds, "tfds", "things/tfrecord:1.0.0"),
    "tfds_array_record": define_file_stream(read_tfds, "tfds", "things/array_record"),
    "webdataset": define_file_stream(
        fp.read_webdataset, "samples.tar*", small_blocks={"block_bytes": 20000}
    ),
    "megatron": define_file_stream(fp.read_megatron, "megatron.idx", small_blocks=_SMALL_BLOCKS),
    "tokens_npy": define_file_stream(fp.read_tokens, "tokens.npy", 4, small_blocks=_SMALL_BLOCKS),
    "tokens_raw": define_file_stream(
        fp.read_tokens, "megatron.bin", 7, small_blocks=_SMALL_BLOCKS, dtype=np.uint16
    ),
    "images": define_file_stream(
        fp.read_images, "images", small_blocks={"block_size": 2}, classes=["b", "a"]
    )._replace(batch_size=4),
    "zip_random_access": Stream(
        lambda _: make_items().shuffle(seed=1).zip(fp.range(45).shuffle(seed=2)).repeat()
    ),
    "zip_aligned": Stream(
        lambda root: (
            fp.read_parquet(f"{root}/table.parquet", block_bytes=300).zip(make_items()).repeat()
        )
    ),
    "zip_one_block": Stream(
        lambda root: fp.read_text(f"{root}/lines.txt").zip(read_records(root)).repeat()
    ),
    "sample": Stream(build_sample),
    "one_block": Stream(
        lambda root: read_records(root).take(30).filter(lambda row: row["id"] != 4).repeat()
    ),
    "source_take_and_repeat": Stream(
        lambda _: make_items().shuffle(seed=1).take(30).repeat().batch(4).map(list),
        None,
    ),
}

# For each operator: a function of the rows and the data directory, and the fields that it reads.
_ROW_OPERATORS = {
    "map": (lambda rows, _: rows.map(lambda row: {"id": -row["id"]}),),
    "global_generators": (
        lambda rows, _: rows.map(lambda _: {"id": random.getrandbits(9) + np.random.randint(9)}),
    ),
    "random_map": (lambda rows, _: rows.random_map(add_noise, seed=4),),
    "filter": (lambda rows, _: rows.filter(lambda row: row["id"] % 3 > 0),),
    "flat_map": (lambda rows, _: rows.flat_map(lambda row: [row] * get_remainder(row)),),
    "map_columns": (lambda rows, _: rows.map_columns(lambda table: {"id": table["id"] * 2}),),
    "nested_map_and_filter": (
        lambda rows, _: (
            rows.batch(3, drop_last=True, per_block=True)
            .map(lambda row: {"id": row["id"] + 1}, nesting_level=1)
            .filter(lambda row: row["id"] % 4 > 0, nesting_level=1, drop_empty_batches=False)
            .unbatch()
        ),
    ),
    "unbatch": (lambda rows, _: rows.batch(3, drop_last=True, per_block=True).unbatch(-1),),
    "demux": (lambda rows, _: rows.demux(3, get_remainder)[1],),
    "rekey": (lambda rows, _: rows.rekey({"number": "id"}),),
    "pad": (lambda rows, _: rows.pad("tokens", 6, pad_id=-1, too_long="truncate"), "tokens"),
    "split": (
        lambda rows, _: rows.concat_documents("tokens", 3, per_block=True).split("tokens", 5),
        "tokens",
    ),
    "pack": (
        lambda rows, _: rows.pack("tokens", 8, pad_id=1).mlperf_targets("tokens", eos_id=9),
        "tokens",
    ),
    "pack_companions": (
        lambda rows, _: rows.pack("tokens", 8, companions="weights").next_token(
            "tokens", loss_mask="weights"
        ),
        *("tokens", "weights"),
    ),
    "pack_whole": (
        lambda rows, _: rows.pack(
            "tokens", 9, split=False, max_segments=2, too_long="drop", companions="weights"
        ),
        *("tokens", "weights"),
    ),
    "pack_whole_keys": (
        lambda rows, _: rows.rekey({"a": "tokens", "b": "tokens"}).pack(
            ["a", "b"], {"a": 9, "b": 12}, split=False, too_long="truncate", pad_id=1
        ),
        "tokens",
    ),
    "tokenize_sentencepiece": (
        lambda rows, root: rows.tokenize(
            "text", get_sentencepiece_path(root), into="ids", bos=True, eos=True
        ),
        "text",
    ),
    "tokenize_json": (
        lambda rows, root: rows.tokenize(
            "text", f"{root}/word_level", bos=5, eos=True, special_tokens=False
        ),
        "text",
    ),
    # Only the records are fixed here, and not their ids and masks.
    "tokenize_completion": (
        lambda rows, root: (
            rows.rekey({"id": "id", "prompt": "text", "answer": "text"})
            .tokenize("prompt", f"{root}/word_level", completion="answer", eos=True)
            .select("id")
        ),
        *("id", "text"),
    ),
    "c4_mlperf_train": (
        lambda rows, root: fp.recipes.c4_mlperf_train(
            rows, get_sentencepiece_path(root), 16, seed=2, bos=True, eos_id=1, pad_id=0
        ),
        "text",
    ),
    "cache": (lambda rows, root: rows.cache(f"{root}/cache"),),
}

_BATCH_OPERATORS = {
    "batch": (lambda rows, _: rows.batch(6, drop_last=True).collate(),),
    "batch_lists": (lambda rows, _: rows.batch(6),),
    "batch_per_block": (lambda rows, _: rows.batch(4, per_block=True).collate(),),
    "collate_function": (
        lambda rows, _: rows.batch(4, per_block=True).collate(
            lambda batch: {"id": np.array([row["id"] for row in batch])}
        ),
    ),
    "groupby": (lambda rows, _: rows.groupby(get_remainder, 8, 3, 2, True, per_block=True),),
    "bucket": (lambda rows, _: rows.bucket("tokens", 6, **_BUCKETS).collate(), "tokens"),
    "bucket_lengths": (
        lambda rows, _: rows.bucket(["tokens", "weights"], 4, lengths=[4, 11]),
        *("tokens", "weights"),
    ),
    "bucket_per_block": (
        lambda rows, _: rows.bucket("tokens", 6, per_block=True, **_BUCKETS).collate(),
        "tokens",
    ),
}

_IMAGE_OPERATORS = {
    "decode_image": lambda rows: rows.decode_image("image"),
    "random_crop_fused": lambda rows: (
        rows.decode_image("image", on_error="skip", max_errors=2)
        .random_resized_crop("image", (6, 8), **_CROP)
        .random_flip("image", seed=3)
    ),
    "center_crop_fused": lambda rows: rows.decode_image("image").center_crop(
        "image", 8, fraction=0.75
    ),
    "crops_unfused": lambda rows: (
        rows.decode_image("image", on_error="skip")
        .random_flip("image", seed=1)
        .random_resized_crop("image", 12, **_CROP)
        .center_crop("image", (6, 8), fraction=0.75)
    ),
}

_ORDERS = {
    "in_order": Stream(lambda root: read_shards(root).select("id").repeat(), **_LATE_STEP),
    "shuffled": Stream(
        lambda _: fp.range(10**6).shuffle(seed=1).random_map(jitter, seed=2), **_LATE_STEP
    ),
    "packed": Stream(build_packed, **_LATE_STEP),
    "mixed": Stream(build_mixed, **_LATE_STEP),
    "shuffle_many_files": Stream(
        lambda root: read_many_files(root).shuffle(seed=1).repeat(), 32, 9, 6
    ),
    "shuffle_twice": Stream(
        lambda root: read_records(root).shuffle(seed=1).shuffle(seed=2).repeat()
    ),
    "shuffle_concat": Stream(
        lambda root: read_records(root).concat(make_items(30, 100)).shuffle(seed=2).repeat()
    ),
    "shuffle_buffer": Stream(
        lambda root: read_records(root).repeat().shuffle(buffer_size=15, seed=2)
    ),
    "shuffle_buffer_per_block": Stream(
        lambda root: (
            read_records(root, "tokens").shuffle(buffer_size=5, seed=2).split("tokens", 4).repeat()
        )
    ),
    "shuffle_batches": Stream(
        lambda root: read_records(root).batch(3).shuffle(buffer_size=5, seed=2).repeat(),
        None,
        7,
        12,
    ),
    "shuffle_cached_items": Stream(
        lambda root: make_items().cache(f"{root}/cache").shuffle(seed=2).repeat()
    ),
    "nested_repeats": Stream(
        lambda root: read_records(root).shuffle(seed=1).repeat(2).concat(make_items(9)).repeat(3)
    ),
    "take": Stream(lambda root: read_records(root).shuffle(seed=1).repeat().take(100)),
    "mux": Stream(lambda root: read_records(root).mux(make_items(9, 100), make_items(30, 200))),
    "mux_shuffled": Stream(
        lambda root: read_records(root).mux(make_items(9, 100)).shuffle(seed=3).repeat()
    ),
    "mix_narrow_window": Stream(
        lambda root: mix_files_and_items(root, {"files": 0.03, "items": 0.97}), 256, 3, 5
    ),
    "mix_schedule": Stream(
        lambda root: mix_files_and_items(
            root,
            {
                0: {"files": 1, "items": 0},
                40: {"files": 1, "items": 3},
                100: {"files": 1, "items": 1},
            },
            into="origin",
        )
    ),
    "mix_continues": Stream(lambda root: mix_finite_inputs(root, "continue")),
    "mix_after_exhaustion": Stream(lambda root: mix_finite_inputs(root, "continue"), saved_step=6),
    "mix_stops": Stream(lambda root: mix_finite_inputs(root, "stop").shuffle(seed=4).repeat()),
    "mix_widened_window": Stream(
        lambda root: fp.mix(
            {
                "files": read_shards(root, block_bytes=1000).select("id").shuffle(),
                "items": make_items(300),
            },
            {"files": 0.02, "items": 0.98},
        ),
        batch_size=100,
    ),
    "mix_default_seeds": Stream(
        lambda root: fp.mix(
            {name: make_items(90).random_map(add_noise) for name in "ab"}, {"a": 1, "b": 2}
        )
    ),
    "zip_default_seeds": Stream(
        lambda root: make_items(200).shuffle().zip(make_items(200).shuffle())
    ),
    "merge": Stream(
        lambda root: (
            make_items(700).repeat(3) + read_shards(root).select("id").repeat(2)
        ).shuffle(),
        batch_size=900,
    ),
    "schedule_across_epochs": Stream(lambda root: build_respelled("repeat_schedule", False)),
    "mix_narrow_window_next_epoch": Stream(
        lambda root: fp.mix(
            {"a": (make_items(200, 0, 4) + make_items(200, 200, 4)).shuffle(), "b": make_items(99)},
            {"a": 1, "b": 50},
            when_exhausted="continue",
        ).repeat(),
        batch_size=50,
        following_steps=16,
    ),
    "mix_random_inputs": Stream(build_random_mix),
    "mix_then_random_map": Stream(
        lambda root: mix_files_and_items(root, {"files": 1, "items": 2}, into=None).random_map(
            add_noise, seed=13
        )
    ),
}

STREAMS = {
    **_ORDERS,
    **_SOURCES,
    **{name: define_operator_stream(*entry) for name, entry in _ROW_OPERATORS.items()},
    **{
        name: define_operator_stream(*entry, batch_size=None)
        for name, entry in _BATCH_OPERATORS.items()
    },
    **{name: define_image_stream(apply) for name, apply in _IMAGE_OPERATORS.items()},
    "apply_tf_data": define_operator_stream(
        lambda rows, _: rows.apply_tf_data(lambda data: data.shuffle(5), per_block=True, seed=3)
    )._replace(needs_tensorflow=True),
}
