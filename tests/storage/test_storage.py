"""Every format from web servers, Google Cloud Storage and S3."""

import itertools
import json
import ssl
import sys

import fsspec
import pytest

from certificates import create_certificates
from fake_object_stores import (
    FaultInjectingMiddleware,
    HttpHandler,
    run_server,
    serve_files,
    serve_store,
)
from feedline import pipeline as fp
from feedline.client import Loader
from feedline.pipeline.pipeline import open_program
from feedline.planner.fingerprint import compute_identity
from feedline.protocol.errors import WorkerError
from feedline.storage import object_store
from harness import list_rows
from sample_files import FILES, FORMATS, RANDOM_ACCESS_FORMATS, ROWS, decode_token_row, encode_jsonl
from source_helpers import (
    frame_record,
    get_error_message,
    make_example,
    read_rows,
)

SHARDS = {
    f"shards/{index:02}.jsonl": encode_jsonl(ROWS[12 * index : 12 * index + 12])
    for index in range(10)
}
SHARDS |= {"shards/": b"", "shards/_SUCCESS": b"done"}
PATTERNS = ["shards", "shards/", "shards/*.jsonl", "**/0?.jsonl", "shards/{00..09}.jsonl"]


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    """The user's fsspec settings."""
    monkeypatch.setattr(object_store, "PAUSES", (0, 0, 0, 0))
    for name in ("https", "gs"):
        monkeypatch.setitem(fsspec.config.conf, name, {})
    object_store._clients.clear()
    yield fsspec.config.conf
    object_store._clients.clear()


@pytest.fixture
def site():
    with serve_files(HttpHandler, FILES) as server:
        yield server


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return create_certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture
def secure_site(certificates, settings):
    settings["https"]["ssl"] = ssl.create_default_context(cafile=certificates / "ca.pem")
    with serve_files(HttpHandler, FILES, certificates) as server:
        yield server


@pytest.mark.parametrize("name", FORMATS)
def test_throttling_and_cut_connections_are_retried(secure_site, name):
    secure_site.faults = iter([503, None, 429, "cut", None, None, None] * 1000)
    assert read_rows(FORMATS[name][1](f"{secure_site.url}/{name}", block_bytes=80_000)) == ROWS
    assert secure_site.counts[503] and secure_site.counts["cut"]


@pytest.mark.slow
def test_a_worker_trusts_only_the_authorities_that_it_is_given(certificates, monkeypatch):
    with serve_files(HttpHandler, FILES, certificates) as site:
        source = fp.read_arrow(f"{site.url}/a.arrow", block_size=20).shuffle()
        assert "CERTIFICATE_VERIFY_FAILED" in get_error_message(source)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "ca.pem"))
        with Loader(source, batch_size=16) as loader:
            assert list_rows(loader) == [ROWS[index] for index in fp.range(len(ROWS)).shuffle()]


def test_the_users_headers_are_sent(site, settings):
    settings["https"]["headers"] = {"Authorization": "Bearer t"}
    assert read_rows(fp.read_jsonl(f"{site.url}/a.jsonl")) == ROWS
    assert site.headers["Authorization"] == "Bearer t"


@pytest.mark.parametrize("name", [name for name in FORMATS if len(FILES[name]) > 1 << 17])
def test_a_server_that_ignores_ranges_is_refused(site, name):
    site.ranges = False
    assert "ignores requests for a range" in get_error_message(
        FORMATS[name][1](f"{site.url}/{name}", block_bytes=80_000)
    )


def test_a_signature_reaches_the_files_beside_the_one_named(site):
    site.files["state.json"] = b'{"_data_files": [{"filename": "a.arrow"}]}'
    assert read_rows(fp.read_arrow(f"{site.url}/?signature=s")) == ROWS
    assert read_rows(fp.read_megatron(f"{site.url}/a?signature=s").map(decode_token_row)) == ROWS


def test_opening_reads_no_records_and_a_block_takes_few_requests(site):
    site.files = {f"{index:02}": encode_jsonl(ROWS) * 4 for index in range(3)}
    stream = iter(fp.read_jsonl(site.url + "/{00..02}", block_bytes=700_000))
    assert not site.sent
    assert list(stream) == ROWS * 12
    assert len(site.sent) <= 2 * 6 and sum(site.sent) < 1.3 * 12 * len(encode_jsonl(ROWS))


def test_a_persistent_failure_is_neither_skipped_nor_reported_as_corruption(site):
    for name, (_, read) in FORMATS.items():
        site.faults = iter(())
        skips = "parquet" not in name and name not in RANDOM_ACCESS_FORMATS
        stream = iter(read(f"{site.url}/{name}", **{"on_error": "skip"} if skips else {}))
        site.faults = iter([500] * 1000)
        with pytest.raises(WorkerError, match=f"5 tries failed.*{name}"):
            list(stream)


def test_errors_name_the_cause_and_keep_signatures_secret(site):
    url = f"{site.url}/a.jsonl?signature=secret"
    assert read_rows(fp.read_jsonl(url)) == ROWS
    assert "No file matches" in get_error_message(fp.read_jsonl(f"{site.url}/absent"))
    assert "cannot be listed" in get_error_message(fp.read_jsonl(f"{site.url}/*.jsonl"))
    site.ranges = False
    messages = [get_error_message(fp.read_jsonl(url, block_bytes=1000))]
    site.faults = iter([403] * 100)
    messages.append(get_error_message(fp.read_jsonl(url)))
    assert "ignores requests for a range" in messages[0] and "credentials" in messages[1]
    assert not any("secret" in message for message in messages)


def test_an_object_that_is_replaced_stops_the_run(site):
    stream = iter(fp.read_jsonl(f"{site.url}/a.jsonl", block_bytes=80_000))
    next(stream)
    site.files["a.jsonl"] = encode_jsonl(ROWS[::-1])
    with pytest.raises(fp.PipelineError, match="was changed after"):
        list(stream)


@pytest.mark.parametrize("name", RANDOM_ACCESS_FORMATS)
def test_pages_of_a_replaced_object_are_not_mixed_with_the_old_ones(site, name):
    stream = iter(FORMATS[name][1](f"{site.url}/{name}"))
    site.files = {name: data[:-1] + b"?" for name, data in site.files.items()}
    with pytest.raises(fp.PipelineError, match="was changed after"):
        list(stream)


def test_without_etags_the_content_is_sampled(site):
    site.tags, source = False, fp.read_jsonl(f"{site.url}/a.jsonl")
    before = compute_identity(open_program(source))
    site.files["a.jsonl"] = encode_jsonl(ROWS[::-1])
    assert compute_identity(open_program(source)) != before


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    assert 'pip install ".[http]"' in get_error_message(fp.read_jsonl("https://127.0.0.1/a"))


@pytest.fixture(scope="module")
def s3():
    import boto3
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    app = FaultInjectingMiddleware(DomainDispatcherApplication(create_backend_app))
    with (
        run_server(make_server("127.0.0.1", 0, app, True)) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "testing")
        client = boto3.client("s3")
        client.create_bucket(Bucket="data")
        app.put = lambda key, data: client.put_object(Bucket="data", Key=key, Body=data)
        app.delete = lambda key: client.delete_object(Bucket="data", Key=key)
        for name, data in (FILES | SHARDS).items():
            app.put(name, data)
        app.is_enabled = True
        yield app


def mark_cloud_test(test):
    return pytest.mark.slow(pytest.mark.filterwarnings("ignore")(test))


@mark_cloud_test
@pytest.mark.parametrize("pattern", PATTERNS)
def test_s3_listings_are_paginated(s3, pattern):
    before = s3.counts["pages"]
    assert read_rows(fp.read_jsonl(f"s3://data/{pattern}")) == ROWS
    assert s3.counts["pages"] >= before + 3 or "{" in pattern


@mark_cloud_test
def test_a_tfds_directory_on_s3(s3):
    directory, split = "tfds/notes/en/1.0.0", {"name": "train", "shardLengths": ["1"]}
    features = {"featuresDict": {"features": {"text": {"text": {}}}}}
    s3.put("tfds/notes/.config/metadata.json", json.dumps({"default_config_name": "en"}))
    s3.put(f"{directory}/dataset_info.json", json.dumps({"name": "notes", "splits": [split]}))
    s3.put(f"{directory}/features.json", json.dumps(features))
    s3.put(
        f"{directory}/notes-train.tfrecord-00000-of-00001", frame_record(make_example(text=[b"a"]))
    )
    assert list(fp.read_tfds("notes", "train", data_dir="s3://data/tfds")) == [{"text": b"a"}]


@mark_cloud_test
def test_an_image_directory_on_s3(s3):
    names = [f"{kind}/{index}.jpg" for kind in ("ant", "bee") for index in range(4)]
    for name in [*names, "README"]:
        s3.put(f"photos/{name}", name.encode())
    rows = [(row["image"].decode(), row["label"]) for row in fp.read_images("s3://data/photos")]
    assert rows == [(name, index // 4) for index, name in enumerate(names)]


@mark_cloud_test
@pytest.mark.parametrize("name", FORMATS)
def test_s3_throttling_and_dropped_connections_are_retried(s3, name):
    before = dict(s3.counts)
    assert read_rows(FORMATS[name][1](f"s3://data/{name}", block_bytes=90_000)) == ROWS
    assert all(s3.counts[fault] > before[fault] for fault in ("throttled", "cut"))


@mark_cloud_test
def test_s3_objects_that_change_or_are_deleted(s3):
    assert "No file matches" in get_error_message(fp.read_jsonl("s3://data/moving/*"))
    s3.put("moving/a", encode_jsonl(ROWS))
    changed, deleted = (
        iter(fp.read_jsonl("s3://data/moving/*", on_error="skip")) for _ in range(2)
    )
    s3.put("moving/a", encode_jsonl(ROWS[::-1]))
    with pytest.raises(fp.PipelineError, match="moving/a was changed after"):
        list(changed)
    s3.delete("moving/a")
    with pytest.raises(WorkerError, match=r"No such file.*moving/a"):
        list(deleted)


@mark_cloud_test
def test_a_worker_reads_s3(s3):
    source = fp.read_jsonl("s3://data/shards", block_bytes=30_000).shuffle()
    with Loader(source, batch_size=16) as loader:
        assert list_rows(loader) == read_rows(source)


@pytest.fixture
def gcs():
    with serve_store("gcs", FILES | SHARDS) as server:
        yield server


@mark_cloud_test
@pytest.mark.parametrize("pattern", PATTERNS)
def test_gcs_listings_are_paginated(gcs, pattern):
    assert read_rows(fp.read_jsonl(f"gs://data/{pattern}")) == ROWS
    assert gcs.counts["pages"] >= 3 or "{" in pattern


@mark_cloud_test
@pytest.mark.parametrize("name", FORMATS)
def test_gcs_throttling_and_dropped_connections_are_retried(gcs, name):
    stream = iter(FORMATS[name][1](f"gs://data/{name}", block_bytes=90_000))
    gcs.faults = iter(["cut", None, 429])
    assert list(stream) == ROWS
    assert gcs.counts["cut"] and gcs.counts[429]


@mark_cloud_test
def test_gcs_errors_name_the_cause(gcs):
    assert "No file matches" in get_error_message(fp.read_jsonl("gs://data/absent/*"))
    changed, deleted = (iter(fp.read_jsonl("gs://data/a.jsonl", on_error="skip")) for _ in range(2))
    gcs.files["a.jsonl"] = encode_jsonl(ROWS[::-1])
    with pytest.raises(fp.PipelineError, match=r"a\.jsonl was changed after"):
        list(changed)
    del gcs.files["a.jsonl"]
    with pytest.raises(WorkerError, match=r"No such file.*a\.jsonl"):
        list(deleted)
    gcs.metadata = {"contentEncoding": "gzip"}
    assert "--clear-content-encoding" in get_error_message(fp.read_jsonl("gs://data/shards"))
    for status in (401, 403):
        gcs.faults = itertools.repeat(status)
        assert "Check the workers' credentials" in get_error_message(
            fp.read_jsonl("gs://data/shards")
        )


@mark_cloud_test
def test_a_worker_reads_a_saved_dataset_from_gcs(gcs):
    gcs.files["saved/train/state.json"] = b'{"_data_files": [{"filename": "data.arrow"}]}'
    gcs.files["saved/dataset_dict.json"] = b'{"splits": ["train"]}'
    gcs.files |= dict.fromkeys(
        ["saved/train/data.arrow", "saved/train/cache.arrow"], FILES["a.arrow"]
    )
    assert "holds the splits ['train']" in get_error_message(fp.read_arrow("gs://data/saved"))
    with Loader(fp.read_arrow("gs://data/saved/train", block_size=9), batch_size=16) as loader:
        assert list_rows(loader) == ROWS
