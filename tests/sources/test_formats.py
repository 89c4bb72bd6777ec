"""Reads every format through a worker, which pickles the readers for its compute processes."""

import gzip
import io
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from feedline import pipeline as fp
from feedline.client import Loader
from harness import list_rows
from source_helpers import (
    frame_record,
    get_error_message,
    make_array_record,
    make_example,
    make_megatron_files,
    make_tar,
    read_rows,
    write_file,
)

IDS = list(range(30))


def test_worker_rows_equal_in_process_rows_for_every_format(tmp_path):
    def save_file(name, data):
        return write_file(tmp_path / name, data)

    def get_first_token(row):
        return {"id": int(row["tokens"][0])}

    table, examples = pa.table({"id": IDS}), [make_example(id=[index]) for index in IDS]
    pq.write_table(table, tmp_path / "parquet")
    feather.write_feather(table, tmp_path / "arrow")
    save_file("array_record", make_array_record(examples))
    for name, data in zip(
        ("m.idx", "m.bin"), make_megatron_files([[[index]] for index in IDS]), strict=True
    ):
        save_file(name, data)
    block_options, features = {"block_bytes": 20}, {"features": {"id": int}}
    sources = [
        fp.read_csv(
            save_file("csv", "id\n" + "".join(f"{index}\n" for index in IDS)), **block_options
        ),
        fp.read_parquet(tmp_path / "parquet", **block_options),
        fp.read_arrow(tmp_path / "arrow", block_size=8),
        fp.read_tfrecord(save_file("tfrecord", b"".join(map(frame_record, examples))), **features),
        fp.read_array_record(tmp_path / "array_record", **features),
        fp.read_webdataset(
            save_file("tar", make_tar((f"{index}.cls", b"%d" % index) for index in IDS))
        ).rekey({"id": "cls"}),
        fp.read_megatron(tmp_path / "m").map(get_first_token),
        fp.read_tokens(save_file("flat", np.uint8(IDS).tobytes()), 1, dtype="uint8").map(
            get_first_token
        ),
    ]
    pipeline = sources[0].concat(*sources[1:]).shuffle()
    with Loader(pipeline, batch_size=16) as loader:
        actual = list_rows(loader)
    assert actual == read_rows(pipeline)
    assert sorted(row["id"] for row in actual) == sorted(IDS * len(sources))


def encode_zip():
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        archive.writestr("0.txt", "text" * 500)
    return out.getvalue()


@pytest.mark.parametrize(
    ("read", "data", "description"),
    [
        (fp.read_parquet, encode_zip(), "a zip archive"),
        (fp.read_arrow, encode_zip(), "a zip archive"),
        (fp.read_array_record, encode_zip(), "a zip archive"),
        (fp.read_tfrecord, encode_zip(), "a zip archive"),
        (fp.read_webdataset, encode_zip(), "a zip archive"),
        (fp.read_webdataset, gzip.compress(encode_zip()), "a zip archive"),
        (fp.read_parquet, gzip.compress(b"PAR1"), "compressed with gzip"),
        (fp.read_parquet, b"PARE" + bytes(100) + b"PARE", "an encrypted Parquet file"),
        (fp.read_arrow, b"FEA1" + bytes(100) + b"FEA1", "a Feather file of version 1"),
        (fp.read_array_record, frame_record(make_example(id=[1])), "a TFRecord file"),
        (fp.read_tfrecord, make_array_record([b"x"]), "an ArrayRecord file"),
    ],
    ids=lambda value: getattr(value, "__name__", value if isinstance(value, str) else ""),
)
def test_error_names_the_actual_format_of_a_file(tmp_path, read, data, description):
    message = get_error_message(read(path := write_file(tmp_path / "a", data), on_error="skip"))
    assert path in message and f" is {description}" in message


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", ["grain", "torch", "datasets"])
def test_from_items_accepts_datasets_of_other_libraries(tmp_path, library):
    records = [{"id": index, "text": f"row {index}"} for index in range(600)]
    if library == "grain":
        import grain

        dataset = grain.MapDataset.source(records)
    elif library == "torch":
        from torch.utils.data import Subset

        dataset = Subset(records, range(600))
    else:
        import datasets

        datasets.Dataset.from_list(records).save_to_disk(tmp_path)
        dataset = datasets.load_from_disk(tmp_path)
    with Loader(fp.from_items(dataset).shuffle(), batch_size=64) as loader:
        assert list_rows(loader) == [records[index] for index in fp.range(600).shuffle()]
