"""Every token of a record equals the record's index, so column row shows its true records."""

import numpy as np
import pytest

from feedline import pipeline as fp
from feedline.core.interfaces import BlockContext
from feedline.execution import blocks, bucket_fitting
from feedline.execution.probe import build_block_schema, probe_source
from feedline.execution.provenance import trace_block
from feedline.ordering.windows import BlockId
from feedline.pipeline.pipeline import open_program
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.columns import Ragged
from feedline.storage.scratch_cache import ScratchCache
from harness import write_jsonl

FIRST_BLOCK = BlockId(0, 0, 0)
RECORDS = [
    {"t": [index] * (index * 7 % 11 + 1), "u": [index] * (index % 3 + 1)} for index in range(60)
]


def trace_rows(pipeline, directory, batches=False, field="t"):
    """Returns the value of `field` and the provenance for column row of the first block."""
    program, scratch = open_program(pipeline), ScratchCache(directory)
    program = bucket_fitting.apply_widths(program, bucket_fitting.fit_widths(program, scratch))
    block_schema = build_block_schema(
        program, [probe_source(program, scratch, 0, batches, False)], batches
    )
    manifest, provenances = trace_block(program, scratch, FIRST_BLOCK, block_schema)
    untraced = blocks.compute_block(program, scratch, FIRST_BLOCK, block_schema)
    assert manifest == pb.Manifest.FromString(untraced.manifest)
    slot = untraced.slots[
        next(column for column in block_schema.schema if column.name == field).slots[0]
    ]
    return list(zip(slot.to_rows() if isinstance(slot, Ragged) else slot, provenances, strict=True))


def is_kept(row):
    return row["t"][0] % 4 != 1


def prepend_token(row):
    return {"t": [row["t"][0], *row["t"]]}


LAYOUTS = {
    "pack": lambda rows: rows.pack("t", 16, pad_id=-1),
    "filter": lambda rows: (
        rows.filter(is_kept).shuffle(buffer_size=9).pack("t", 16, pad_id=-1).filter(is_kept)
    ),
    "flat_map": lambda rows: rows.flat_map(lambda row: [row] * (row["t"][0] % 3)).pack(
        "t", 5, pad_id=-1
    ),
    "documents": lambda rows: rows.pack("t", 8, split=False, too_long="drop", pad_id=-1),
    "truncated": lambda rows: rows.pack("t", 8, split=False, too_long="truncate", pad_id=-1),
    "two keys": lambda rows: rows.pack(["u", "t"], {"t": 16, "u": 5}, split=False, pad_id=-1),
    "mlperf": lambda rows: (
        rows.concat_documents("t", 7)
        .split("t", 13)
        .shuffle(buffer_size=5)
        .pack("t", 16, split=False, pad_id=-1)
    ),
    "changed": lambda rows: rows.split("t", 4).map(prepend_token).pack("t", 16, pad_id=-1),
    "pad": lambda rows: rows.pad("t", 6, pad_id=-1, too_long="truncate"),
    "regrouped": lambda rows: (
        rows.groupby(lambda row: row["t"][0] % 3).unbatch().pack("t", 9, pad_id=-1)
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_token_is_traced_to_its_record(layout, tmp_path):
    rows = trace_rows(LAYOUTS[layout](fp.from_items(RECORDS, block_size=70)), tmp_path)
    assert len(rows) > 5
    for tokens, provenance in rows:
        traced_records = np.full(len(tokens), -1)
        for span in provenance.spans:
            if span.key == "t":
                (traced_records[span.start : span.stop],) = span.records
        assert traced_records.tolist() == tokens.tolist() == provenance.tokens["t"].tolist()


def test_spans_have_the_rows_segment_ids(tmp_path):
    packed = fp.from_items(RECORDS[:4]).pack("t", 10)
    actual = [
        [(span.segment, *span.records) for span in provenance.spans]
        for _, provenance in trace_rows(packed, tmp_path)
    ]
    assert actual == [[(1, 0), (2, 1), (3, 2)], [(1, 2), (2, 3)], [(1, 3)]]


@pytest.mark.parametrize(
    "make_batches",
    [
        lambda rows: rows.batch(7, per_block=True).collate(),
        lambda rows: rows.groupby(lambda row: row["t"][0] % 3, group_size=4),
        lambda rows: rows.bucket("t", 4, max_length=16, per_block=True),
    ],
)
def test_members_of_worker_batches_are_traced_individually(make_batches, tmp_path):
    source = fp.from_items([{"t": [index] * 3} for index in range(60)], block_size=70)
    rows = trace_rows(make_batches(source), tmp_path, batches=True)
    assert [provenance.spans[0].records for _, provenance in rows] == [(t[0],) for t, _ in rows]
    assert len(rows) == 60


def test_a_batch_function_merges_the_records_of_its_members(tmp_path):
    pipeline = fp.from_items(RECORDS[:6]).batch(3, per_block=True).map(lambda rows: rows[::-1])
    actual = [
        provenance.spans[0].records
        for _, provenance in trace_rows(pipeline, tmp_path, batches=True)
    ]
    assert actual == [(0, 1, 2)] * 3 + [(3, 4, 5)] * 3


def test_locate_records_gives_the_file_and_line_of_each(tmp_path):
    for name, count in (("a", 3), ("b", 2), ("c", 300)):
        write_jsonl(
            tmp_path / f"{name}.jsonl",
            [{"location": f"{name} {index + 1}"} for index in range(count)],
        )
    reader = open_program(fp.read_jsonl(f"{tmp_path}/*.jsonl", block_bytes=900)).chains[0].reader
    for block_index in range(reader.partition.block_count):
        context = BlockContext(BlockId(0, 0, block_index), ScratchCache(tmp_path))
        rows = reader.read(context).to_rows()
        expected = [
            "{}/{}.jsonl, line {}".format(tmp_path, *row["location"].split()) for row in rows
        ]
        assert reader.locate_records(context, list(range(0, len(rows), 2))) == expected[::2]


def test_a_cache_does_not_change_provenance(tmp_path):
    source = fp.read_jsonl(write_jsonl(tmp_path / "data.jsonl", RECORDS)).shuffle().filter(is_kept)
    expected = [provenance.spans for _, provenance in trace_rows(source.pack("t", 16), tmp_path)]
    for _ in ("filling", "filled"):
        actual = trace_rows(source.cache(tmp_path / "cache").pack("t", 16), tmp_path)
        assert [provenance.spans for _, provenance in actual] == expected
