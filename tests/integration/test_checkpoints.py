"""States and caches that earlier releases saved, and states that Orbax saves beside a model."""

import importlib.metadata
import json
import os
import socket
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import pipelines
from feedline.client import Loader, StateError, state
from harness import SUPPORT_DIRECTORY, list_rows, take
from respelled_streams import RESPELLED_STREAMS
from save_states import digest_following_rows, digest_rows, open_loader, start_worker
from saved_caches import CACHE_ARCHIVE, CACHED_PIPELINES, read_through_cache
from saved_data import STATE_DIRECTORY, write_data
from saved_streams import STREAMS

SAVED_STATES = {
    path.stem: json.loads(path.read_text())
    for path in sorted(STATE_DIRECTORY.glob("format-*.json"))
}
SAVED_NAMES = [
    pytest.param(name, marks=[pytest.mark.slow] if STREAMS[name].needs_tensorflow else [])
    for name in {name: None for entries in SAVED_STATES.values() for name in entries}
]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("saved"))


@pytest.fixture(scope="module")
def worker():
    with start_worker() as worker:
        yield worker


def list_allowed_changes(saved_state):
    """Returns `allow` for restoring `saved_state`.

    The build may differ if the stream has functions or images, or if its tokenizer library has
    another version.
    """
    libraries = saved_state["identity"]["libraries"]
    may_differ = any(
        name not in ("sentencepiece", "tokenizers") or importlib.metadata.version(name) != version
        for name, version in libraries.items()
    )
    return ["build"] if may_differ else []


def test_every_stream_has_a_saved_state_in_the_current_format():
    entries = SAVED_STATES[f"format-{state.FORMAT}"]
    assert entries.keys() == STREAMS.keys(), "run tests/support/save_states.py"


@pytest.mark.parametrize("name", SAVED_NAMES)
def test_saved_state_resumes_with_recorded_rows(data_directory, worker, name):
    saved = {stem: entries[name] for stem, entries in SAVED_STATES.items() if name in entries}
    with open_loader(name, data_directory, worker) as loader:
        for stem, entry in saved.items():
            loader.set_state(entry["state"], allow=list_allowed_changes(entry["state"]))
            assert loader.step == STREAMS[name].saved_step, stem
            assert digest_following_rows(name, loader) == entry["rows"], stem


@pytest.mark.parametrize("name", RESPELLED_STREAMS)
def test_rejected_state_error_names_argument_that_resumes_it(worker, name):
    def open_respelled(is_respelled):
        args = {"name": name, "is_respelled": is_respelled}
        return Loader("build_respelled", args=args, workers=worker.address, batch_size=7)

    entry = json.loads((STATE_DIRECTORY / "respelled.json").read_text())[name]
    allow = list_allowed_changes(entry["state"])
    ((argument, value),) = RESPELLED_STREAMS[name][1].items()
    with open_respelled(False) as loader, pytest.raises(StateError, match=f"{argument}={value}"):
        loader.set_state(entry["state"], allow=allow)
    with open_respelled(True) as loader:
        loader.set_state(entry["state"], allow=allow)
        assert digest_rows(list_rows(take(loader, 6))) == entry["rows"]


@pytest.mark.parametrize("name", CACHED_PIPELINES)
def test_saved_cache_is_hit(data_directory, tmp_path, name):
    def list_entries():
        return {path: path.stat().st_ino for path in (tmp_path / name).rglob("*.block")}

    with zipfile.ZipFile(CACHE_ARCHIVE) as archive:
        archive.extractall(tmp_path, [path for path in archive.namelist() if path.startswith(name)])
    expected, entries = (tmp_path / f"{name}.rows").read_text(), list_entries()
    for path in entries:  # The link keeps a replaced entry's inode from being reused.
        (tmp_path / f"{path.name}.link").hardlink_to(path)
    assert digest_rows(read_through_cache(name, data_directory, tmp_path / name)) == expected
    assert list_entries() == entries

    # A miss does write an entry, so the run above had none.
    next(iter(entries)).unlink()
    assert digest_rows(read_through_cache(name, data_directory, tmp_path / name)) == expected
    assert len(list_entries()) == len(entries)


def run_hosts(host_count, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    processes = [
        subprocess.Popen(
            [
                sys.executable,
                *map(
                    str, [SUPPORT_DIRECTORY / "orbax_host.py", port, index, host_count, *arguments]
                ),
            ],
            env={**os.environ, "JAX_NUM_CPU_DEVICES": "1"},
            stdout=subprocess.PIPE,
        )
        for index in range(host_count)
    ]
    try:
        outputs = [process.communicate(timeout=170)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * host_count
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_four_processes_save_with_orbax_and_two_restore(tmp_path, corpus, workers):
    saving_hosts = run_hosts(4, 8, tmp_path, corpus, *workers)
    restoring_hosts = run_hosts(2, 6, tmp_path, corpus, *workers)
    expected = [row["inputs"].tolist() for row in take(pipelines.text(str(corpus)), 3 * 8 + 3 * 6)]
    assert all(host["rows"] == expected[:24] for host in saving_hosts)
    for host in restoring_hosts:
        assert host["rows"] == expected[24:]
        assert host["model"] == np.sum(expected, axis=0).tolist()
    for host in saving_hosts:
        assert "the step is 3 in processes 0, 2, 3 and 4 in process 1" in host["disagreement"]
