"""The same patterns give the same files on a disk, S3, GCS, a web server and the hub."""

import errno
import glob
import itertools
import json
import os
import random
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from fake_object_stores import HttpHandler, serve_store
from feedline import pipeline as fp
from feedline.client import Loader
from feedline.pipeline.pipeline import open_program
from feedline.protocol.errors import WorkerError
from feedline.storage import files, object_store
from harness import Worker, list_rows
from sample_files import FILES, FORMATS, ROWS, encode_jsonl, encode_parquet
from source_helpers import get_error_message, read_rows, write_file
from store_parameters import GCS, S3

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 12345\n"


def on_stores(*kinds):
    return pytest.mark.parametrize("store", kinds, indirect=True)


on_all = on_stores("disk", "http", "hf", S3, GCS)
on_listable = on_stores("disk", "hf", S3, GCS)
on_remote = on_stores("http", "hf", S3, GCS)


@pytest.fixture
def store(request, tmp_path, monkeypatch):
    monkeypatch.setattr(object_store, "PAUSES", (0, 0, 0, 0))
    if request.param != "disk":
        with serve_store(request.param) as server:
            server.kind, server.put = request.param, server.files.__setitem__
            yield server
        return
    disk = SimpleNamespace(kind="disk", root=str(tmp_path), failing_prefixes={})
    disk.put = lambda name, data: write_file(tmp_path / name, data)
    scan_directory = os.scandir

    def scan_or_fail(path):  # File modes would not stop a test that runs as root.
        if status := disk.failing_prefixes.get(str(path).removeprefix(f"{tmp_path}/")):
            code = errno.EACCES if status == 403 else errno.EIO
            raise OSError(code, os.strerror(code), path)
        return scan_directory(path)

    monkeypatch.setattr(os, "scandir", scan_or_fail)
    yield disk


def put_names(store, *names):
    """Writes files that hold their own names."""
    for name in names:
        store.put(name, name.encode())


def read_names(store, *patterns):
    return [row["text"] for row in fp.read_text([f"{store.root}/{each}" for each in patterns])]


@on_listable
def test_directories_and_globs(store):
    visible = ["d/a.txt", "d/b.txt", "d/sub/c.txt", "d/sub/deep/e.txt"]
    put_names(store, *visible, "d/_f.txt", "d/.g.txt", "d/.cache/h.txt", "d/_temporary/0/a.txt")
    put_names(store, "d2/a.txt", "d.txt")
    expected = {
        "d": visible,
        "d/": visible,
        "d/*": ["d/_f.txt", *visible[:2]],
        "d/?.txt": visible[:2],
        "d/[!a].txt": ["d/b.txt"],
        "d/**": ["d/_f.txt", *visible],
        "d/**/?.txt": visible,
        "d*/a.txt": ["d/a.txt", "d2/a.txt"],
        "d/*/*/*.txt": ["d/sub/deep/e.txt"],
        "**/deep/*": ["d/sub/deep/e.txt"],
        "d/.*": ["d/.g.txt"],
        "**/.cache/*": ["d/.cache/h.txt"],
        "d/_temporary": ["d/_temporary/0/a.txt"],
        "{d2,d/sub}/*.txt": ["d2/a.txt", "d/sub/c.txt"],
    }
    assert {pattern: read_names(store, pattern) for pattern in expected} == expected
    for pattern in ("absent", "absent/*", "d/*.csv", "d/*/", "d/a.txt/*"):
        assert "No file matches" in get_error_message(fp.read_text(f"{store.root}/{pattern}"))


@on_listable
def test_random_globs_match_what_python_matches(store, tmp_path):
    generator = random.Random(0)
    for _ in range(25):
        parents = generator.choices(["a", "ab", "b", ".h"], k=generator.randrange(4))
        name = "/".join([*parents, generator.choice(["a.x", "b.x", "ab.y", ".c.x"])])
        put_names(store, name)
        write_file(tmp_path / name, name)
    for _ in range(40):
        parents = generator.choices(["*", "**", "a", "a*", "?", ".*"], k=generator.randrange(3))
        pattern = "/".join([*parents, generator.choice(["*", "**", "*.x", "[ab].x", "a.x", ".*"])])
        matched = glob.glob(pattern, root_dir=tmp_path, recursive=True)
        expected = sorted({f"{store.root}/{n}" for n in matched if (tmp_path / n).is_file()})
        assert files.list_paths(f"{store.root}/{pattern}") == expected, pattern


@on_all
def test_special_characters_in_a_name_are_literal(store):
    names = ["a[1].txt", "run[v2]/a.txt", "a b+é.txt", "100%.txt", "lang=en/a.txt"]
    put_names(store, *names, "a1.txt", "runv/a.txt")
    assert read_names(store, *names) == names
    if store.kind != "http":
        put_names(store, "{a,b}.txt", "a.txt", "b.txt", "x#1")
        assert read_names(store, "{a,b}.txt", "x#1") == ["{a,b}.txt", "x#1"]
        for pattern in ("run[v2]", "run[v2]/*.txt"):
            assert read_names(store, pattern) == ["run[v2]/a.txt"]


@on_all
def test_a_brace_range_needs_every_member_and_an_empty_file_has_no_records(store):
    put_names(store, "0.txt", "2.txt")
    store.put("1.txt", b"")
    assert read_names(store, "{0..2}.txt") == ["0.txt", "2.txt"]
    assert f"No file matches '{store.root}/3.txt'" in get_error_message(
        fp.read_text(store.root + "/{0..3}.txt")
    )


@on_listable
@pytest.mark.parametrize("pattern", ["d", "d/*/*.txt", "d/**/*.txt", "d/*/a.txt", "d/en"])
def test_a_directory_that_cannot_be_listed_is_an_error(store, pattern):
    put_names(store, "d/de/a.txt", "d/en/a.txt", "d/fr/a.txt")
    store.failing_prefixes["d/en/"] = 403
    assert "cannot be opened: [Errno 13]" in get_error_message(
        fp.read_text(f"{store.root}/{pattern}")
    )
    # These libraries would first retry a 503 for half a minute.
    store.failing_prefixes["d/en/"] = 409 if store.kind in ("gcs", "hf") else 503
    with pytest.raises(WorkerError, match=r"cannot be opened: \[Errno 5\]"):
        read_names(store, pattern)


@on_listable
def test_a_directory_that_the_pattern_cannot_match_is_not_listed(store):
    put_names(store, "d/de/a.txt", "d/en/a.txt")
    store.failing_prefixes["d/en/"] = 403
    assert read_names(store, "d/d*/*.txt") == ["d/de/a.txt"]


@on_stores(S3, GCS)
@pytest.mark.parametrize("marker", ["d/code", "d/code/"])
def test_a_directory_marker_hides_nothing(store, marker):
    put_names(store, "d/code/a.txt")
    store.put(marker, b"")
    for pattern in ("d", "d/code", "d/code/", "d/*/*", "d/**"):
        assert read_names(store, pattern) == ["d/code/a.txt"]
    store.failing_prefixes["d/code/"] = 403
    assert "credentials" in get_error_message(fp.read_text(f"{store.root}/d/code"))


@on_listable
def test_photographs_may_start_with_an_underscore(store):
    names = ["cat/DSC_0001.JPG", "cat/_DSC0002.JPG", "dog[1]/_MG_0003.JPG"]
    put_names(store, *(f"p/{name}" for name in [*names, "cat/._a.JPG", "_other/a.jpg", "README"]))

    def read_labels(**options):
        source = fp.read_images(f"{store.root}/p", **options)
        return [(row["image"].decode()[2:], row["label"]) for row in source]

    assert read_labels() == list(zip(names, [0, 0, 1], strict=True))
    assert read_labels(classes=["dog[1]", "_other"]) == [("_other/a.jpg", 1), (names[2], 0)]
    store.failing_prefixes["p/cat/"] = 403
    assert "[Errno 13]" in get_error_message(fp.read_images(f"{store.root}/p"))


@on_listable
def test_sidecars_are_not_read_unless_they_are_named(store):
    data = ["d/a.txt", "d/license.txt"]
    sidecars = ["README.md", "readme.txt", "LICENSE", "SHA256SUMS", "a.txt.md5", "a.txt.idx"]
    sidecars += ["_SUCCESS", "dataset_info.json", "metadata.json"]
    put_names(store, *data, *(f"d/{name}" for name in sidecars))
    for pattern in ("d", "d/*", "d/**", "d/*.txt"):
        assert read_names(store, pattern) == data
    assert read_names(store, "d/a*") == ["d/a.txt"]
    named = ["d/LICENSE", "d/*.idx", "*/metadata.json", "d/*.md"]
    assert read_names(store, *named) == [
        "d/LICENSE",
        "d/a.txt.idx",
        "d/metadata.json",
        "d/README.md",
    ]
    assert "no data file" in get_error_message(fp.read_text(f"{store.root}/d/a.txt.*"))


@on_listable
def test_a_file_that_could_be_data_or_a_sidecar_must_be_named(store):
    put_names(store, "d/city.json", "d/state.json", "d/town.json", "m/README.md", "m/guide.md")
    assert "d/state.json, whose name is that of" in get_error_message(
        fp.read_text(f"{store.root}/d")
    )
    assert read_names(store, "d", "d/state.json") == ["d/city.json", "d/state.json", "d/town.json"]
    assert read_names(store, "m") == ["m/README.md", "m/guide.md"]


@on_all
def test_a_git_lfs_pointer_is_refused_by_every_reader(store):
    readers = {name: read for name, (_, read) in FORMATS.items()} | {"a.txt": fp.read_text}
    for name in readers:
        store.put(name, LFS_POINTER.encode())
    for name, read in readers.items():
        assert f"{name} is a Git LFS pointer" in get_error_message(read(f"{store.root}/{name}"))
    if store.kind != "http":
        store.put("p/a.jpg", LFS_POINTER.encode())
        assert "a.jpg is a Git LFS pointer" in get_error_message(fp.read_images(f"{store.root}/p"))


@pytest.mark.slow
@on_stores("hf")
def test_every_format_is_read_from_a_revision(store):
    store.files.update(FILES)
    for name, (_, read) in FORMATS.items():
        assert read_rows(read(f"{store.root}@v1/{name}", block_bytes=90_000)) == ROWS
    assert not any("/main/" in path for _, path in store.requests)
    assert "repository not found" in get_error_message(
        fp.read_text("hf://datasets/org/absent/a.txt")
    )
    assert "is not of the form" in get_error_message(fp.read_text("hf://datasets/org"))


@on_all
@pytest.mark.parametrize("name", ["a.jsonl", "a.arrow"])
def test_a_file_that_changes_is_noticed(store, name):
    store.put(name, FILES[name])
    stream = iter(FORMATS[name][1](f"{store.root}/{name}", block_bytes=80_000))
    store.put(name, FILES[name].replace(ROWS[60]["text"].encode(), ROWS[61]["text"].encode()))
    with pytest.raises(fp.PipelineError, match=f"{name} was changed after"):
        list(stream)


@on_stores("hf", S3, GCS)
def test_opening_again_sees_new_files(store):
    put_names(store, "d/a.txt")
    assert read_names(store, "d", "d/*") == ["d/a.txt"]
    put_names(store, "d/b.txt")
    assert read_names(store, "d") == read_names(store, "d/*") == ["d/a.txt", "d/b.txt"]


@on_stores(GCS)
def test_a_new_generation_with_the_same_content_is_no_change(store):
    store.put("a.jsonl", encode_jsonl(ROWS))
    stream = iter(fp.read_jsonl(f"{store.root}/a.jsonl", block_bytes=80_000))
    store.metadata = {"generation": "7"}
    assert list(stream) == ROWS


@on_remote
def test_rotated_credentials_are_picked_up(store):
    store.put("a.jsonl", encode_jsonl(ROWS))
    store.write_token("FIRST")
    store.token, source = "FIRST", fp.read_jsonl(f"{store.root}/a.jsonl", block_bytes=80_000)
    stream = iter(source)
    first_row = next(stream)
    store.write_token("SECOND")
    store.token = "SECOND"
    assert [first_row, *stream] == ROWS
    store.write_token("THIRD")  # This time, a metadata request meets the expired token.
    store.token = "THIRD"
    assert list(source) == ROWS


@on_remote
def test_a_block_costs_one_read_and_few_extra_bytes(store):
    content = b"".join(b'{"id": %d, "text": "%s"}\n' % (k, b"x" * 1000) for k in range(4000))
    store.put("a.jsonl", content)
    source = fp.read_jsonl(f"{store.root}/a.jsonl", block_bytes=400_000)
    block_count, stream = open_program(source).partitions[0].block_count, iter(source)
    assert sum(store.sent) < 30_000
    store.requests.clear(), store.sent.clear()
    assert [row["id"] for row in stream] == list(range(4000))
    kinds = ("redirect", "cdn") if store.kind == "hf" else ("read",)
    assert Counter(kind for kind, _ in store.requests) == dict.fromkeys(kinds, block_count)
    assert sum(store.sent) < 1.07 * len(content)


@on_stores("http")
def test_a_row_group_is_read_without_megabytes_beyond_it(store):
    records = [dict.fromkeys("abcde", f"{index:02}" * 5000) for index in range(100)]
    store.put("a.parquet", content := encode_parquet(records, 20))
    assert read_rows(fp.read_parquet(f"{store.root}/a.parquet")) == records
    assert sum(store.sent) < 1.3 * len(content)


@pytest.mark.slow
@on_stores("http")
def test_a_throttled_worker_does_not_fail_the_loader(store, tmp_path, monkeypatch):
    class Throttling(HttpHandler):
        def do_GET(self):
            if self.headers["Authorization"] == "THROTTLED":
                self.server.counts[503] += 1
                return self.send_failure(503)
            return super().do_GET()

    store.RequestHandlerClass = Throttling
    store.put("a.jsonl", encode_jsonl(ROWS))
    module = write_file(
        tmp_path / "served.py",
        "from feedline import pipeline as fp\n"
        f"def train() -> fp.Pipeline:\n    return fp.read_jsonl('{store.root}/a.jsonl')\n",
    )
    with ExitStack() as stack:
        addresses = []
        for token in ("THROTTLED", "HEALTHY"):
            monkeypatch.setenv("FSSPEC_HTTPS", json.dumps({"headers": {"Authorization": token}}))
            addresses.append(stack.enter_context(Worker(module)).address)
        with Loader("train", workers=addresses, batch_size=16) as loader:
            assert list_rows(loader) == ROWS
    assert store.counts[503] >= 5


@on_stores("http")
def test_a_web_directory_is_not_read_as_its_index_page(store):
    class IndexPage(store.RequestHandlerClass):
        def do_GET(self):
            self.send_reply(b"<a href='a.txt'>a.txt</a>", "read", {"Content-Type": "text/html"})

    store.RequestHandlerClass = IndexPage
    assert "cannot be listed" in get_error_message(fp.read_text(f"{store.root}/d/"))
    assert "cannot be listed" in get_error_message(fp.read_images(f"{store.root}/d"))


@on_stores("http")
def test_a_signed_url_and_its_redirect_are_sent_byte_for_byte(store):
    query = "?type=application%2Fjson&name=%7e%3d,'a'&Signature=a~b%2B+_"

    class Redirecting(store.RequestHandlerClass):
        def do_GET(self):
            if self.path.startswith("/old"):
                return self.send_reply(b"", "redirect", {"Location": f"/l%3Den/a.txt{query}"}, 302)
            return super().do_GET()

    store.RequestHandlerClass = Redirecting
    put_names(store, "l=en/a.txt")
    assert read_names(store, f"old%3d{query}") == ["l=en/a.txt"]
    assert {path for _, path in store.requests} == {f"/old%3d{query}", f"/l%3Den/a.txt{query}"}


@on_stores("http")
def test_retry_after_is_honoured(store, monkeypatch):
    put_names(store, "a.txt")
    stream, pauses = iter(fp.read_text(f"{store.root}/a.txt")), []
    monkeypatch.setattr(object_store, "time", SimpleNamespace(sleep=pauses.append))
    store.faults, store.failure_headers = iter([429]), {"Retry-After": "7"}
    assert list(stream) == [{"text": "a.txt"}]
    assert pauses == [7]


@pytest.mark.slow  # fsspec's WebHDFS client needs requests.
def test_the_host_of_another_scheme_is_used():
    class WebHdfs(HttpHandler):
        def do_GET(self):
            path, _, query = self.path.removeprefix("/webhdfs/v1").partition("?")
            options = dict(pair.split("=") for pair in query.split("&"))
            content = self.server.files["a"]
            status = {"type": "FILE", "length": len(content), "pathSuffix": "a"}
            if options["op"] == "OPEN":
                return self.send_reply(
                    content[int(options["offset"]) :][: int(options["length"])], "read"
                )
            status = {"type": "DIRECTORY", "length": 0} if path == "/d" else status
            listed = [{"type": "FILE", "length": len(content), "pathSuffix": "a"}]
            body = {"FileStatus": status, "FileStatuses": {"FileStatus": listed}}
            return self.send_reply(json.dumps(body).encode(), "metadata")

    with (
        serve_store("http", {"a": b"first\n" * 200_000}, WebHdfs) as first,
        serve_store("http", {"a": b"second\n"}, WebHdfs) as second,
    ):
        roots = [server.url.replace("http", "webhdfs") for server in (first, second)]
        source = fp.read_text([f"{roots[1]}/d", f"{roots[0]}/d/*"], block_bytes=20_000)
        texts = [row["text"] for row in itertools.islice(source, 2)]
    assert texts == ["second", "first"]
    assert sum(first.sent) < 100_000
