import gzip
import math
import random
import shutil
import subprocess
import tarfile

import fsspec
import pytest

from feedline import pipeline as fp
from feedline.sources import webdataset
from source_helpers import (
    count_blocks,
    get_error_message,
    make_failing_function,
    make_tar,
    read_rows,
    read_rows_and_drops,
    write_file,
)

ROWS = [
    {
        "__key__": f"v1.0/{'long' * 30 if index % 2 else ''}/{index:03}".replace("//", "/"),
        "jpg": bytes([index]) * (index * 97 % 1500),
        "cls": index,
        "meta.json": {"k": [index]},
        "txt": f"né {index}",
    }
    for index in range(12)
]


def generate_members(samples):
    for row in samples:
        key = row["__key__"]
        yield from [(f"{key}.JPG", row["jpg"]), (f"{key}.cls", b"%d\n" % row["cls"])]
        yield f"{key}.meta.json", b'{"k": [%d]}' % row["cls"]
        yield f"{key}.txt", row["txt"].encode()


NON_SAMPLE_MEMBERS = [
    ("v1.0", None),
    ("__meta__/a.txt", b"x"),
    ("README", b"x"),
    ("v1.0/._000.jpg", b"x"),
]
DATA = make_tar(generate_members(ROWS))
ARCHIVES = {
    "pax.tar": DATA,
    "gnu.tar": make_tar([*NON_SAMPLE_MEMBERS, *generate_members(ROWS)], tarfile.GNU_FORMAT),
    "ustar.tar": make_tar(generate_members(ROWS), tarfile.USTAR_FORMAT),
    "joined.tar": make_tar(generate_members(ROWS[:5]))
    + make_tar([])
    + make_tar(generate_members(ROWS[5:])),
    "a.TGZ": gzip.compress(DATA),
}


@pytest.mark.parametrize("block_bytes", [None, 700, 9001])
@pytest.mark.parametrize("name", ARCHIVES)
def test_any_block_size_yields_complete_samples(tmp_path, name, block_bytes):
    source = fp.read_webdataset(
        write_file(tmp_path / name, ARCHIVES[name]), block_bytes=block_bytes
    )
    assert read_rows(source) == ROWS
    assert block_bytes != 700 or count_blocks(source) > 3


@pytest.mark.parametrize(
    ("extra", "expected_message"),
    [
        ([("x.cls", b"1"), ("x.CLS", b"1")], "'cls' twice"),
        ([("x.json", b"{")], "cannot be decoded"),
    ],
)
def test_bad_sample_is_reported_or_skipped(tmp_path, extra, expected_message):
    path = write_file(
        tmp_path / "a", make_tar([*generate_members(ROWS[:5]), *extra, *generate_members(ROWS[5:])])
    )
    assert f"{path}, record 'x' at" in (message := get_error_message(fp.read_webdataset(path)))
    assert expected_message in message
    skipping = fp.read_webdataset(path, on_error="skip", block_bytes=5000)
    assert read_rows_and_drops(skipping) == (ROWS, {"corrupt": 1})
    assert "record 'v1.0/006' at" in get_error_message(
        skipping.map(make_failing_function("cls", 6))
    )


def test_json_members_are_parsed_like_json_lines(tmp_path):
    documents = [b'{"id": 18446744073709551617, "loss": Infinity}', b'"\\ud800"']
    path = write_file(
        tmp_path / "a", make_tar((f"{index}.json", data) for index, data in enumerate(documents))
    )
    assert "lone surrogate" in get_error_message(fp.read_webdataset(path))
    expected = [{"__key__": "0", "json": {"id": 2**64 + 1, "loss": math.inf}}]
    assert read_rows_and_drops(fp.read_webdataset(path, on_error="skip")) == (
        expected,
        {"corrupt": 1},
    )


@pytest.mark.parametrize("block_bytes", [None, 700])
def test_a_sample_without_a_member_in_use_is_skipped(tmp_path, block_bytes):
    path = write_file(
        tmp_path / "a",
        make_tar(member for member in generate_members(ROWS) if member[0] != "v1.0/006.txt"),
    )
    source = fp.read_webdataset(path, on_error="skip", block_bytes=block_bytes)
    expected = [{"cls": row["cls"], "txt": row["txt"]} for row in ROWS if row["cls"] != 6]
    assert read_rows_and_drops(source.select("cls", "txt")) == (expected, {"corrupt": 1})
    assert [row["cls"] for row in source] == list(range(12))


MEMBERS = list(generate_members(ROWS))
UNSORTED = {
    "by extension": sorted(MEMBERS, key=lambda member: member[0].rpartition(".")[2]),
    "directory order": random.Random(0).sample(MEMBERS, len(MEMBERS)),
    "one appended": [*MEMBERS[:3], *MEMBERS[4:], MEMBERS[3]],
    "one misplaced": [*MEMBERS[:11], *MEMBERS[12:32], MEMBERS[11], *MEMBERS[32:]],
}


@pytest.mark.parametrize("block_bytes", [None, 700, 9001])
@pytest.mark.parametrize("name", ["a.tar", "a.tgz"])
@pytest.mark.parametrize("order", UNSORTED)
def test_nonadjacent_members_never_yield_an_incomplete_row(tmp_path, order, name, block_bytes):
    data = make_tar(UNSORTED[order])
    path = write_file(tmp_path / name, gzip.compress(data) if name == "a.tgz" else data)
    source = fp.read_webdataset(path, on_error="skip", max_errors=99, block_bytes=block_bytes)
    for pipeline in (source, source.shuffle()):
        with pytest.raises(fp.PipelineError, match=r"not adjacent.*--sort=name"):
            for row in pipeline:
                assert row in ROWS


def test_a_large_remote_archive_is_scanned_only_for_disjoint_fields(tmp_path, monkeypatch):
    def record_scan(content):
        scanned_names.append(content.split.unit.file.name)
        return find_split_record(content)

    scanned_names, find_split_record = [], webdataset._find_split_record
    monkeypatch.setattr(webdataset, "_find_split_record", record_scan)
    monkeypatch.setattr(webdataset, "_SMALL_FILE_BYTES", 0)
    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    store.pipe(f"{url}/optional", make_tar([*MEMBERS[:11], *MEMBERS[12:]]))
    store.pipe(f"{url}/unsorted", make_tar(UNSORTED["by extension"]))
    assert len(read_rows(fp.read_webdataset(f"{url}/optional", block_bytes=5000))) == len(ROWS)
    assert "not adjacent" in get_error_message(
        fp.read_webdataset(f"{url}/unsorted", block_bytes=5000)
    )
    assert scanned_names == ["unsorted"]
    store.rm(url, recursive=True)


@pytest.mark.parametrize("block_bytes", [None, 700])
def test_optional_members_and_repeated_keys_are_valid(tmp_path, block_bytes):
    names = ["0.jpg", "0.txt", "1.jpg", "2.txt", "0.jpg", "0.txt"]
    path = write_file(tmp_path / "a", make_tar((name, b"x") for name in names))
    fields = [sorted(row)[1:] for row in fp.read_webdataset(path, block_bytes=block_bytes)]
    assert fields == [["jpg", "txt"], ["jpg"], ["txt"], ["jpg", "txt"]]


def test_unused_members_are_not_decoded(tmp_path):
    path = write_file(tmp_path / "a", make_tar([("x.json", b"{"), ("x.cls", b"3")]))
    assert read_rows(fp.read_webdataset(path).select("cls")) == [{"cls": 3}]


def test_truncated_archive_never_yields_a_partial_sample(tmp_path):
    data = make_tar(generate_members(ROWS[:3]))
    for size in range(100, len(data.rstrip(b"\0")) + 400, 256):
        path = write_file(tmp_path / "a", data[:size])
        assert path in get_error_message(fp.read_webdataset(path))
        if size > 2000:
            actual, drops = read_rows_and_drops(fp.read_webdataset(path, on_error="skip"))
            assert actual == ROWS[: len(actual)] and drops == {"corrupt": 1}


@pytest.mark.parametrize("block_bytes", [None, 3000])
def test_corrupt_header_is_not_treated_as_end_of_archive(tmp_path, block_bytes):
    offset = DATA.index(b"v1.0/006.cls")
    path = write_file(tmp_path / "a", DATA[:offset] + b"w" + DATA[offset + 1 :])
    source = fp.read_webdataset(path, on_error="skip", block_bytes=block_bytes)
    assert "not a tar header" in get_error_message(source)


def test_zeroed_header_is_not_treated_as_padding(tmp_path):
    offset = DATA.index(b"v1.0/006.JPG") - 1024
    path = write_file(tmp_path / "a", DATA[:offset] + bytes(512) + DATA[offset + 1536 :])
    assert path in get_error_message(fp.read_webdataset(path))


def test_nested_archive_is_not_read_as_samples(tmp_path):
    path = write_file(tmp_path / "a", make_tar([("x.tar", DATA), ("y.tar", DATA)]))
    assert "archive inside it" in get_error_message(fp.read_webdataset(path, block_bytes=20000))
    assert [row["tar"] for row in fp.read_webdataset(path)] == [DATA, DATA]


@pytest.mark.skipif(not shutil.which("tar"), reason="there is no tar command")
def test_output_of_the_tar_command_is_read(tmp_path):
    names = [write_file(tmp_path / name, data) and name for name, data in generate_members(ROWS)]
    subprocess.run(["tar", "cf", "a.tar", *names], cwd=tmp_path, check=True)
    assert read_rows(fp.read_webdataset(tmp_path / "a.tar", block_bytes=2000)) == ROWS


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_shards_written_by_webdataset_are_read(tmp_path):
    from webdataset import ShardWriter

    with ShardWriter(str(tmp_path / "x-%06d.tar"), maxcount=5, verbose=0) as writer:
        for row in ROWS:
            writer.write(row)
    assert (
        read_rows(fp.read_webdataset(tmp_path / "x-{000000..000002}.tar", block_bytes=4000)) == ROWS
    )
