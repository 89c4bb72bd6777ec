"""Grain on the trainer's host."""

import glob

import grain
from absl import flags

from benchmarks import processes

flags.FLAGS.mark_as_parsed()

# Its docs advise no threads for data in memory, and these files are in the page cache.
READ_OPTIONS = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


def shuffle_records(records, once: bool) -> grain.MapDataset:
    """Returns `records` shuffled: one epoch if `once`, else endless."""
    return grain.MapDataset.source(records).seed(0).shuffle().repeat(1 if once else None)


def open_array_records(pattern: str) -> grain.sources.ArrayRecordDataSource:
    """Returns a source of the ArrayRecord files that match `pattern`."""
    options = {"index_storage_option": "in_memory"}
    return grain.sources.ArrayRecordDataSource(sorted(glob.glob(pattern)), reader_options=options)


def prefetch_on_all_cores(batches: grain.IterDataset, buffer_size: int = 2) -> grain.IterDataset:
    """Returns `batches` computed by one process per core, each up to `buffer_size` ahead."""
    options = grain.MultiprocessingOptions(
        processes.count_cores(), per_worker_buffer_size=buffer_size
    )
    return batches.mp_prefetch(options)
