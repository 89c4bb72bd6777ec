"""The same rows in every file format."""

import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from feedline import pipeline as fp
from source_helpers import (
    frame_record,
    make_array_record,
    make_arrow_file,
    make_example,
    make_megatron_files,
    make_tar,
)

ROWS = [
    {"id": index, "text": xxhash.xxh3_128_hexdigest(bytes([index])) * 100} for index in range(120)
]


def encode_jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def encode_parquet(records, row_group_size):
    table = pa.Table.from_pylist(records)
    pq.write_table(table, stream := io.BytesIO(), row_group_size, compression="none")
    return stream.getvalue()


def read_tar(url, **options):
    return fp.read_webdataset(url, **options).rekey({"id": "cls", "text": "txt"})


def read_examples(url, **options):
    return fp.read_tfrecord(url, features={"id": int, "text": str}, **options)


PAIRS = [(row["id"], row["text"].encode()) for row in ROWS]
FORMATS = {
    "a.jsonl": (encode_jsonl(ROWS), fp.read_jsonl),
    "a.jsonl.gz": (gzip.compress(encode_jsonl(ROWS), 0), fp.read_jsonl),
    "a.csv": (b"id,text\n" + b"".join(b'%d,"%s"\n' % pair for pair in PAIRS), fp.read_csv),
    "a.parquet": (encode_parquet(ROWS, 20), fp.read_parquet),
    "large.parquet": (encode_parquet(ROWS, 500), fp.read_parquet),
    "a.tfrecord": (
        b"".join(frame_record(make_example(id=[index], text=[text])) for index, text in PAIRS),
        read_examples,
    ),
    "a.tar": (
        make_tar(
            member
            for index, text in PAIRS
            for member in [(f"{index}.cls", b"%d" % index), (f"{index}.txt", text)]
        ),
        read_tar,
    ),
}


IDS = [[index, *text] for index, text in PAIRS]


def decode_token_row(row):
    return {"id": int(row["tokens"][0]), "text": bytes(row["tokens"][1:].tolist()).decode()}


def make_random_access_reader(read, *arguments, **options):
    def read_source(url, block_bytes=None):
        rows = read(url, *arguments, block_size=50, **options)
        return rows.map(decode_token_row) if read in (fp.read_megatron, fp.read_tokens) else rows

    return read_source


INDEX, TOKENS = make_megatron_files([[ids] for ids in IDS])
RANDOM_ACCESS_FORMATS = {
    "a.arrow": (
        make_arrow_file(pa.Table.from_pylist(ROWS), "stream"),
        make_random_access_reader(fp.read_arrow),
    ),
    "a.feather": (
        make_arrow_file(pa.Table.from_pylist(ROWS), "file", "zstd"),
        make_random_access_reader(fp.read_arrow),
    ),
    "a.array_record": (
        make_array_record(
            [make_example(id=[index], text=[text]) for index, text in PAIRS],
            "group_size:1,uncompressed",
        ),
        make_random_access_reader(fp.read_array_record, features={"id": int, "text": str}),
    ),
    "a.idx": (INDEX, make_random_access_reader(fp.read_megatron)),
    "a.bin": (TOKENS, make_random_access_reader(fp.read_tokens, len(IDS[0]), dtype="uint16")),
}
FORMATS |= RANDOM_ACCESS_FORMATS
FILES = {name: data for name, (data, _) in FORMATS.items()}
