"""Token files and ArrayRecord."""

import gzip
import io
import os
import pickle
import struct
import sys

import numpy as np
import pytest

from feedline import pipeline as fp
from source_helpers import (
    get_error_message,
    make_array_record,
    make_example,
    make_failing_function,
    make_megatron_files,
    make_tar,
    read_rows,
    write_file,
)

DOCUMENTS = [[[60000 + index, *range(index % 5)]] * (index % 3) for index in range(50)]
EXPECTED_ROWS = [{"tokens": [token for ids in document for token in ids]} for document in DOCUMENTS]


def write_megatron(prefix, documents, dtype="<u2"):
    for suffix, data in zip((".idx", ".bin"), make_megatron_files(documents, dtype), strict=True):
        write_file(prefix.with_name(prefix.name + suffix), data)
    return prefix


def permute_items(items, seed):
    return [items[index] for index in fp.range(len(items)).shuffle(seed=seed)]


@pytest.mark.parametrize("pattern", ["", "*.idx", "*.bin", "*", "{a,b,c}"])
def test_megatron_yields_one_row_per_document(tmp_path, pattern):
    write_megatron(tmp_path / "a", DOCUMENTS[:20])
    write_megatron(tmp_path / "b", [])
    write_megatron(tmp_path / "c", DOCUMENTS[20:], "<i4")
    source = fp.read_megatron(tmp_path / pattern, block_size=7)
    assert read_rows(source) == EXPECTED_ROWS
    assert read_rows(source.shuffle(seed=2)) == permute_items(EXPECTED_ROWS, 2)
    assert {row["tokens"].dtype for row in source} == {np.dtype(np.int32)}


@pytest.mark.parametrize(
    ("suffix", "size", "expected_message"),
    [(".bin", 10, "its index counts"), (".idx", 100, "incomplete"), (".idx", 5, "not a Megatron")],
)
def test_error_names_a_truncated_megatron_file(tmp_path, suffix, size, expected_message):
    prefix = write_megatron(tmp_path / "a", DOCUMENTS)
    os.truncate(f"{prefix}{suffix}", size)
    message = get_error_message(fp.read_megatron(prefix))
    assert f"a{suffix}" in message and expected_message in message


def test_wrong_length_in_megatron_index_is_detected(tmp_path):
    index, tokens = make_megatron_files([[[1, 2]], [[3, 4]], [[5]]])
    write_file(tmp_path / "a.idx", index[:38] + b"\1" + index[39:])
    write_file(tmp_path / "a.bin", tokens)
    assert "a.idx, record 1 (counting from 0)" in get_error_message(fp.read_megatron(tmp_path))


@pytest.mark.parametrize(
    ("counts", "boundaries"),
    [
        (struct.pack("<QQ", 3, 1), bytes(8)),
        (struct.pack("<QQ", 3, 0), b""),
        (struct.pack("<Q", 3), b""),
    ],
    ids=["only the first boundary", "no boundaries", "fairseq"],
)
def test_without_document_boundaries_each_sequence_is_a_row(tmp_path, counts, boundaries):
    sequences = [[1, 2], [], [3, 4, 5]]
    index, tokens = make_megatron_files([sequences])
    write_file(tmp_path / "a.idx", index[:18] + counts + index[34:70] + boundaries)
    write_file(tmp_path / "a.bin", tokens)
    write_megatron(tmp_path / "b", DOCUMENTS)
    expected = [{"tokens": ids} for ids in sequences] + EXPECTED_ROWS
    assert read_rows(fp.read_megatron(tmp_path).shuffle(seed=1)) == permute_items(expected, 1)


def test_legacy_megatron_format_is_rejected(tmp_path):
    write_file(tmp_path / "a.idx", b"TNTIDX\0\0" + bytes(40))
    write_file(tmp_path / "a.bin", bytes(4))
    assert "legacy lazy format" in get_error_message(fp.read_megatron(tmp_path))


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_metadata_files_are_not_read_as_tokens(tmp_path, dtype):
    write_file(tmp_path / "000.ds", np.arange(8, dtype=dtype).tobytes())
    for name in ("000.ds.index", "000.ds.metadata", "000.ds.loss", "000.csv.gz", "meta.pkl"):
        write_file(tmp_path / name, b"\1\2\3\4")
    for paths in (tmp_path, tmp_path / "*"):
        assert read_rows(fp.read_tokens(paths, 8, dtype=dtype)) == [{"tokens": list(range(8))}]
    paths = [tmp_path / "000.ds", tmp_path / "000.ds.index"]
    assert "000.ds.index has the name of an" in get_error_message(
        fp.read_tokens(paths, 8, dtype=dtype)
    )


@pytest.mark.parametrize("name", ["a.bin.mask", "a_offsets.bin", "a_doc_idx.npy"])
def test_possible_index_among_token_files_is_rejected(tmp_path, name):
    write_file(tmp_path / "a.bin", bytes(8))
    write_file(tmp_path / name, bytes(8))
    assert f"{name} is named like an index" in get_error_message(
        fp.read_tokens(tmp_path, 4, dtype="u2")
    )


def encode_npz():
    np.savez(output := io.BytesIO(), ids=np.arange(4))
    return output.getvalue()


OTHER_FORMATS = {
    "a zip archive": encode_npz(),
    "a safetensors file": struct.pack("<Q", 16) + b'{"ids": {}}'.ljust(16),
    "a Python pickle": pickle.dumps(list(range(9))),
    "a tar archive": make_tar([("a.bin", bytes(8))]),
    "a Megatron index": make_megatron_files([[[1]]])[0],
    "a packed LitGPT file": b"LITPKDS" + bytes(17),
    "compressed": gzip.compress(bytes(100)),
    "text": b"gpt2|2\n8\n8.00 T\n",
}


@pytest.mark.parametrize("description", OTHER_FORMATS)
def test_other_formats_are_not_read_as_tokens(tmp_path, description):
    path = write_file(tmp_path / "a.bin", OTHER_FORMATS[description])
    assert f"{path} is {description}" in get_error_message(fp.read_tokens(path, 4, dtype="uint16"))


def test_text_is_read_as_byte_level_tokens(tmp_path):
    write_file(tmp_path / "a.txt", text := b"To be, or not to be\n")
    assert read_rows(fp.read_tokens(tmp_path, 99, dtype="uint8")) == [{"tokens": list(text)}]


def test_token_dtypes_without_a_common_integer_type_are_rejected(tmp_path):
    np.save(tmp_path / "a.npy", np.uint64([2**63 + 1]))
    np.save(tmp_path / "b.npy", np.int32([1]))
    assert "no integer type holds both" in get_error_message(fp.read_tokens(tmp_path, 4))


def test_a_mapped_file_that_shrinks_is_an_error_not_a_crash(tmp_path):
    prefix = write_megatron(tmp_path / "a", [[range(5000)]] * 9)
    stream = iter(fp.read_megatron(prefix, block_size=1))
    next(stream)
    os.truncate(f"{prefix}.bin", 0)
    with pytest.raises(fp.PipelineError, match="was changed after"):
        list(stream)


def test_flat_files_yield_every_token(tmp_path):
    ids = np.arange(60000, 60025, dtype=np.uint16)
    header = np.array([20240520, 1, 5, *[0] * 253], "<i4")
    write_file(tmp_path / "a.bin", ids[:10].tobytes())
    np.save(tmp_path / "b.npy", ids[10:20].reshape(2, 5))
    write_file(tmp_path / "c.bin", header.tobytes() + ids[20:].tobytes())
    source = fp.read_tokens(tmp_path, 4, dtype="uint16", block_size=3)
    expected = [{"tokens": run.tolist()} for run in np.split(ids, [4, 8, 10, 14, 18, 20, 24])]
    assert read_rows(source) == expected and read_rows(source.shuffle(seed=1)) == permute_items(
        expected, 1
    )
    assert read_rows(fp.read_tokens(tmp_path / "c.bin", 4)) == expected[-2:]
    assert "a dtype" in get_error_message(fp.read_tokens(tmp_path / "a.bin", 4))
    assert "does not fit tokens of int64" in get_error_message(
        fp.read_tokens(tmp_path / "a.bin", 4, dtype="i8")
    )
    assert "does not fit tokens of uint8" in get_error_message(
        fp.read_tokens(tmp_path / "c.bin", 4, dtype="u1")
    )
    assert "holds uint16" in get_error_message(fp.read_tokens(tmp_path / "b.npy", 4, dtype="int32"))


@pytest.mark.parametrize("options", ["group_size:1", "group_size:8,uncompressed"])
def test_array_record_yields_decoded_examples(tmp_path, options):
    records = [make_example(id=[index], text=[b"t%d" % index]) for index in range(50)]
    for name, part in {"a": records[:20], "b": [], "c": records[20:]}.items():
        write_file(tmp_path / name, make_array_record(part, options))
    source = fp.read_array_record(tmp_path, features={"id": int, "text": str}, block_size=7)
    expected = [{"id": index, "text": f"t{index}"} for index in range(50)]
    assert read_rows(source) == expected and read_rows(source.shuffle(seed=4)) == permute_items(
        expected, 4
    )
    assert "c, record 5 (counting from 0)" in get_error_message(
        source.shuffle().map(make_failing_function("id", 25))
    )
    assert [row["record"] for row in fp.read_array_record(tmp_path, raw=True)] == records


def test_error_locates_a_bad_array_record(tmp_path):
    data = make_array_record([make_example(), b"text" * 50], "group_size:1,uncompressed")
    write_file(path := tmp_path / "a", data)
    assert f"{path}, record 1 (counting from 0): b'text" in get_error_message(
        fp.read_array_record(path)
    )
    write_file(path, data.replace(b"texttext", b"textnext", 1))
    message = get_error_message(fp.read_array_record(path, raw=True))
    assert f"{path}, record 1 (counting from 0): the ArrayRecord data is damaged" in message
    for corrupt_data in (data[:-100], b"something else"):
        write_file(path, corrupt_data)
        assert f"{path} is not ArrayRecord" in get_error_message(
            fp.read_array_record(path, raw=True)
        )


def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "array_record.python.array_record_module", None)
    source = fp.read_array_record(write_file(tmp_path / "a", "x"))
    assert 'pip install ".[array-record]"' in get_error_message(source)
