"""No password, signature or header reaches a log, an error or a metric."""

import itertools
import json
import logging
import traceback

import fsspec
import pytest

from fake_object_stores import serve_store
from feedline import pipeline as fp
from feedline.cli import logs
from feedline.common.redaction import redact_secrets
from feedline.protocol import feedline_pb2 as pb
from feedline.protocol.errors import FeedlineError
from feedline.storage import object_store
from feedline.worker.metrics import Metrics
from source_helpers import get_error_message
from store_parameters import GCS, S3

SIGNED_URL = "https://user:SECRET@host/a.jsonl?Signature=SECRET"


@pytest.fixture(autouse=True)
def disable_pauses(monkeypatch):
    monkeypatch.setattr(object_store, "PAUSES", (0, 0, 0, 0))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"read('{SIGNED_URL}') failed", "read('https://host/a.jsonl') failed"),
        (f'{{"url": "{SIGNED_URL}", "n": 1}}', '{"url": "https://host/a.jsonl", "n": 1}'),
        ("HTTPS://SECRET@host/a?SECRET", "HTTPS://host/a"),
        ("http://host/a b?name=UTF-8''a&sig=SECRET", "http://host/a b"),
        ("sftp://user:SE@CR'ET@host:22/a", "sftp://host:22/a"),
        ("ftp://user:SE/CRET@host/a", "ftp://host/a"),
        ("az://container/a?sv=1&sig=SECRET", "az://container/a"),
        ("{'Authorization': b'Bearer SECRET'}", "{'Authorization': b'<redacted>'}"),
        ("headers=<CIMultiDictProxy('X-Custom': 'SECRET')>", "headers=<redacted>"),
    ],
)
def test_secrets_are_removed(text, expected):
    assert redact_secrets(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "s3://bucket/part-?.jsonl",
        "hf://datasets/org/data@v1/a",
        "http://host:80/a@b",
        "http://[::1]:80/a@b",
        "abfss://container@account/a",
        "Is it https://host/a? Set pad_token=0.",
    ],
)
def test_other_text_is_unchanged(text):
    assert redact_secrets(text) == text


@pytest.mark.parametrize("kind", ["http", "hf", S3, GCS])
def test_debug_logs_and_errors_of_a_store_hold_no_secret(kind, caplog):
    caplog.set_level(logging.DEBUG)
    with serve_store(kind, {"a.txt": b"line\n" * 1000}) as server:
        url = f"{server.root}/a.txt"
        if kind == "http":
            url = f"{url}?Signature=SECRET".replace("//", "//user:SECRET@")
            fsspec.config.conf["https"] = {"headers": {"X-Custom": "SECRET"}}
        else:
            server.write_token("SECRET-TOKEN")
        if kind == "hf":
            caplog.set_level(logging.DEBUG, "huggingface_hub")
        source = fp.read_text(url)
        assert len(list(source)) == 1000
        output = [source.explain()]
        for status, is_opened in itertools.product((403, 503 if kind == "http" else 409), (0, 1)):
            server.faults = iter(())
            stream = iter(source) if is_opened else source
            server.faults = itertools.repeat(status)
            with pytest.raises(FeedlineError, match=r"a\.txt") as caught:
                list(stream)
            output += traceback.format_exception(caught.value)
    assert caplog.records
    assert [line for line in [*output, *caplog.text.splitlines()] if "SECRET" in line] == []


def test_an_error_of_any_scheme_holds_no_secret(monkeypatch):
    class Refusing(fsspec.AbstractFileSystem):
        def ls(self, path, **options):
            raise PermissionError("the password SECRET ONE is wrong")

    fsspec.register_implementation("refusing", Refusing, clobber=True)
    for scheme in ("refusing", "unknown"):
        message = get_error_message(fp.read_text(f"{scheme}://user:SECRET ONE@host/a"))
        assert "SECRET" not in message and f"{scheme}://" in message

    def fail(row):
        raise ValueError(f"cannot fetch {SIGNED_URL}")

    assert "SECRET" not in get_error_message(fp.range(1).map(fail))


@pytest.mark.parametrize("log_format", logs.FORMATS)
def test_a_worker_log_holds_no_secret(log_format):
    fields = {"msg": "Opened with args %s", "args": (json.dumps([SIGNED_URL]),), "url": SIGNED_URL}
    line = logs.FORMATS[log_format].format(logging.makeLogRecord({**fields, "levelname": "INFO"}))
    assert "https://host/a.jsonl" in line and "SECRET" not in line


def test_arguments_in_a_worker_status_hold_no_secret():
    metrics = Metrics(["train"], list)
    arguments = json.dumps({"url": f"https://user:{'SECRET' * 50}@host/a?sig=SECRET"})
    metrics.record_progress(
        pb.Progress(job=pb.Job(pipeline="train", args=arguments), interval_seconds=1)
    )
    assert metrics.get_status().loaders[0].job.args == '{"url": "https://host/a"}'
