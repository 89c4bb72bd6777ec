"""The cases in Feedline. The benchmark's workers serve this file."""

from benchmarks.operators import (
    BATCH_SIZE,
    BUCKET_LENGTHS,
    LENGTH,
    SOURCE_COUNT,
    compute_features,
    generate_documents,
    get_range_size,
    passes_filter,
)
from feedline import pipeline as fp


def _shuffle_records(records: list[dict], once: bool) -> fp.Pipeline:
    return fp.from_items(records).shuffle(seed=0).repeat(1 if once else None)


def split_packing(once: bool) -> fp.Pipeline:
    """Packs documents, splitting them across rows. One epoch if `once`."""
    return _shuffle_records(generate_documents(), once).pack("t", LENGTH)


def whole_packing(once: bool) -> fp.Pipeline:
    """Packs documents without splitting them. One epoch if `once`."""
    return _shuffle_records(generate_documents(), once).pack("t", LENGTH, split=False)


def mlperf(once: bool) -> fp.Pipeline:
    """Concatenates, splits and packs documents in MLPerf's format. One epoch if `once`."""
    return (
        _shuffle_records(generate_documents(), once)
        .concat_documents("t", 128, per_block=True)
        .split("t", LENGTH)
        .pack("t", LENGTH, split=False, in_order=True)
        .mlperf_targets("t")
    )


def buckets(once: bool) -> fp.Pipeline:
    """Batches documents by length. One epoch if `once`."""
    return _shuffle_records(generate_documents(), once).bucket(
        "t", BATCH_SIZE, lengths=BUCKET_LENGTHS
    )


def mixture(once: bool) -> fp.Pipeline:
    """Mixes padded documents from many sources. It is endless, whatever `once` is."""
    documents = generate_documents()
    inputs = {
        str(index): _shuffle_records(documents[index::SOURCE_COUNT], once=False).pad("t", LENGTH)
        for index in range(SOURCE_COUNT)
    }
    return fp.mix(inputs, {name: 1 + int(name) for name in inputs})


def combining(once: bool) -> fp.Pipeline:
    """Zips, shuffles, takes and concatenates ranges, which are short if `once`."""
    count = get_range_size(once)
    pairs = fp.range(count).zip(fp.range(count, 2 * count)).shuffle(seed=0)
    return pairs.take(count // 2) + pairs


def per_row(once: bool) -> fp.Pipeline:
    """Maps and filters a shuffled range, which is short if `once`."""
    return (
        fp.range(get_range_size(once)).shuffle(seed=0).map(compute_features).filter(passes_filter)
    )
