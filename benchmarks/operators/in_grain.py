"""The cases in Grain, with its own operators wherever it has them."""

import contextlib

import grain
import numpy as np

from benchmarks.operators import (
    BATCH_SIZE,
    BUCKET_LENGTHS,
    LENGTH,
    SMALL_ROW_BATCH_SIZE,
    SOURCE_COUNT,
    compute_features,
    generate_documents,
    get_range_size,
    passes_filter,
)
from benchmarks.systems.in_grain import READ_OPTIONS, prefetch_on_all_cores, shuffle_records


@contextlib.contextmanager
def start_system(name: str, parallel: bool, once: bool):
    """Yields the stream opener of case `name`: one epoch if `once`, on all cores if `parallel`."""
    batches = _DATASET_FACTORIES[name](once)
    yield lambda: iter(prefetch_on_all_cores(batches, 16) if parallel else batches)


def _shuffle_documents(once):
    return shuffle_records(generate_documents(), once).to_iter_dataset(READ_OPTIONS)


def _make_split_packing(once):
    rows = grain.experimental.ConcatThenSplitIterDataset(
        _shuffle_documents(once), length_struct={"t": LENGTH}
    )
    return rows.batch(BATCH_SIZE)


def _make_whole_packing(once):
    packer = grain.experimental.BestFitPackIterDataset
    return packer(
        _shuffle_documents(once), length_struct={"t": LENGTH}, num_packing_bins=128
    ).batch(BATCH_SIZE)


def _make_mlperf(once):
    return _make_split_packing(once).map(_format_for_mlperf)


def _format_for_mlperf(batch):
    targets = np.ones_like(batch["t"])
    targets[:, :-1] = batch["t"][:, 1:]
    segmentation = batch["t_segment_ids"] * (targets > 1)
    return {
        "inputs": batch["t"],
        "inputs_segmentation": segmentation,
        "inputs_position": batch["t_positions"],
        "targets": targets,
        "targets_segmentation": segmentation,
        "targets_position": batch["t_positions"],
    }


class _Flatten(grain.experimental.FlatMapTransform):
    max_fan_out = 256

    def flat_map(self, element):
        return element


def _make_buckets(once):
    # Grain has no operator for this, so each group of documents is sorted and batched here.
    groups = _shuffle_documents(once).batch(256 * BATCH_SIZE, batch_fn=_bucket_rows)
    return grain.experimental.FlatMapIterDataset(groups, _Flatten())


def _bucket_rows(rows):
    rows = sorted(rows, key=lambda row: len(row["t"]))
    batches = [rows[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE)]
    widths = [
        next(width for width in BUCKET_LENGTHS if width >= len(batch[-1]["t"])) for batch in batches
    ]
    return list(map(_pad_rows, batches, widths, strict=True))


def _pad_rows(rows, width=LENGTH):
    tokens = np.zeros((len(rows), width), np.int32)
    for padded, row in zip(tokens, rows, strict=True):
        padded[: len(row["t"])] = row["t"]
    return {"t": tokens, "t_length": np.array([len(row["t"]) for row in rows], np.int32)}


def _make_mixture(once):
    inputs = [
        shuffle_records(generate_documents()[index::SOURCE_COUNT], once=False)
        for index in range(SOURCE_COUNT)
    ]
    mixed = grain.MapDataset.mix(inputs, [1 + index for index in range(SOURCE_COUNT)])
    return mixed.to_iter_dataset(READ_OPTIONS).batch(BATCH_SIZE, batch_fn=_pad_rows)


def _make_combining(once):
    halves = [
        grain.MapDataset.range(get_range_size(once)),
        grain.MapDataset.range(get_range_size(once), 2 * get_range_size(once)),
    ]
    pairs = grain.experimental.ZipMapDataset(halves).shuffle(seed=0)
    joined = grain.MapDataset.concatenate([pairs[: get_range_size(once) // 2], pairs])
    return joined.batch(SMALL_ROW_BATCH_SIZE).to_iter_dataset(READ_OPTIONS)


def _make_per_row(once):
    rows = grain.MapDataset.range(get_range_size(once)).shuffle(seed=0).map(compute_features)
    return rows.filter(passes_filter).to_iter_dataset(READ_OPTIONS).batch(SMALL_ROW_BATCH_SIZE)


# By case. Each matches the pipeline of that name in in_feedline.py.
_DATASET_FACTORIES = {
    "split_packing": _make_split_packing,
    "whole_packing": _make_whole_packing,
    "mlperf": _make_mlperf,
    "buckets": _make_buckets,
    "mixture": _make_mixture,
    "combining": _make_combining,
    "per_row": _make_per_row,
}
