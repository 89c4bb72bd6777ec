"""An edit to a file, a variable or a global that a function reads is always detected."""

import functools
import importlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from feedline import pipeline as fp
from feedline.client import Loader, PipelineError, StateError, WorkerError
from harness import Worker

SERVED = """
import functools, os, tempfile, threading
from pathlib import Path
from feedline import pipeline as fp

HERE = Path(__file__).parent
ON_IMPORT = int((HERE / "import.txt").read_text())
class Settings:
    factor = 1
_memo = {}

@functools.cache
def load_number(name):
    return int((HERE / f"{name}.txt").read_text())

def load_memoized(name):
    if name not in _memo:
        _memo[name] = int((HERE / f"{name}.txt").read_text())
    return _memo[name]

def use_temporary_files(index):
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "a")).write_text(str(os.getpid()))
        path.read_text()
    (path := HERE / f"scratch-{os.getpid()}").write_text(str(index))
    Path("/proc/self/stat").read_text(), dict(os.environ), os.path.expanduser("~")
    return int(path.read_text())

def download_once(index):
    if not (path := HERE / f"download-{index // 100}").exists():
        (partial := HERE / f"partial-{os.getpid()}").write_text("7")
        partial.rename(path)
    return int(path.read_text())

FUNCTIONS = {
    "import": lambda index: ON_IMPORT,
    "cache": lambda index: load_number("first"),
    "memo": lambda index: load_memoized("first"),
    "late": lambda index: load_number("late") if index >= 100 else 0,
    "variable": lambda index: len(os.environ["TEST_" + str("SECRET")]),
    "temporary": use_temporary_files,
    "download": download_once,
    "data": lambda index: int((HERE / "data" / str(index)).read_text()),
}
def read_import(index): return ON_IMPORT
def read_settings(index): return Settings.factor

def rows(kind: str, count: int = 400) -> fp.Pipeline:
    function = read_import if kind == "import" else FUNCTIONS[kind]
    return fp.range(count, block_size=20).map(function)

def set_attribute() -> fp.Pipeline:
    Settings.factor = 2
    return fp.range(4).map(read_settings)

def set_variable() -> fp.Pipeline:
    os.environ["TEST_SCALE"] = "2"
    return fp.range(4).map(lambda index: int(os.getenv("TEST_SCALE", "1")))
"""


def write_checkout(directory):
    (directory / "data").mkdir(parents=True)
    (directory / "served.py").write_text(SERVED)
    for name in ("import.txt", "first.txt", "late.txt", *(f"data/{index}" for index in range(400))):
        (directory / name).write_text("1")
    return directory


@pytest.fixture(scope="module")
def checkouts(tmp_path_factory):
    """Two workers, each with its own directory and environment."""
    first, second = (write_checkout(tmp_path_factory.mktemp("checkout")) for _ in range(2))
    environments = [
        os.environ | {"TEST_SECRET": secret, "HOME": f"/{secret}"}
        for secret in ("abcxyz", "uvwxyz")
    ]
    with (
        Worker(first / "served.py", env=environments[0], processes=2) as first_worker,
        Worker(second / "served.py", env=environments[1]) as second_worker,
    ):
        yield [first, second], [first_worker.address, second_worker.address]


def open_loader(kind, workers, **args):
    return Loader("rows", args={"kind": kind, **args}, workers=workers, batch_size=20, timeout=60)


def read_values(loader):
    with loader:
        return {value for batch in loader for value in batch["value"].tolist()}


@pytest.mark.parametrize(
    "kind",
    [
        "import",
        "data",
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("temporary", "download")),
    ],
)
def test_workers_in_different_directories_agree(checkouts, kind):
    with open_loader(kind, checkouts[1]) as loader:
        assert len(list(loader)) == 20
        assert len(json.dumps(loader.get_state())) < 1200


@pytest.mark.parametrize("kind", ["cache", pytest.param("memo", marks=pytest.mark.slow)])
def test_edit_to_a_memoized_file_gives_a_new_version(checkouts, kind):
    directories, workers = checkouts
    for directory in directories:
        (directory / "first.txt").write_text("1")
    with open_loader(kind, workers[0]) as loader:
        state = loader.get_state()
        assert read_values(loader) == {1}
    # The second job in these processes must have the version that new processes give it.
    assert read_values(open_loader(kind, workers, count=200)) == {1}
    (directories[0] / "first.txt").write_text("22")
    with open_loader(kind, workers[0]) as loader:
        with pytest.raises(StateError, match=r"file 'first\.txt'.*allow=\['build'\]"):
            loader.set_state(state)
        assert read_values(loader) == {22}
    with pytest.raises(WorkerError, match=r"different versions.*first\.txt"):
        open_loader(kind, workers)


@pytest.mark.slow
def test_file_of_a_later_block_is_compared_between_workers_and_loaders(checkouts):
    directories, workers = checkouts
    assert read_values(open_loader("late", workers)) == {0, 1}
    (directories[0] / "late.txt").write_text("22")
    with pytest.raises(WorkerError, match=r"file 'late\.txt' .* is not the same"):
        read_values(open_loader("late", workers))
    assert read_values(open_loader("late", workers[0])) == {0, 22}


def test_variable_is_named_without_its_value(checkouts):
    with pytest.raises(WorkerError, match="environment variable 'TEST_SECRET'") as caught:
        open_loader("variable", checkouts[1])
    assert "xyz" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [("set_variable", "variable 'TEST_SCALE' was set"), ("set_attribute", "'Settings.factor'")],
)
def test_global_that_a_served_function_sets_is_rejected(checkouts, name, message):
    with pytest.raises(PipelineError, match=message):
        Loader(name, workers=checkouts[1][1], batch_size=4)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), [("import", "ON_IMPORT"), ("cache", "first.txt")])
def test_replaced_process_does_not_read_an_edited_file(tmp_path, kind, name):
    with (
        Worker(write_checkout(tmp_path) / "served.py") as worker,
        open_loader(kind, worker.address, count=10**7) as loader,
    ):
        next(loader)
        for file_name in ("import.txt", "first.txt"):
            (tmp_path / file_name).write_text("22")
        for child in psutil.Process(worker.process.pid).children():
            child.kill()
        with pytest.raises((PipelineError, WorkerError), match=name):
            assert all(batch["value"].tolist() == [1] * 20 for batch in loader)


TRAINER_MODULE = """
import sqlite3
CONFIG, OFFSET, _connection = {"scale": 1}, 0, None
class Rule:
    _sign = 1
def connect():
    global _connection
    _connection = _connection or sqlite3.connect(":memory:")
def transform(index):
    connect()
    return Rule._sign * (index * CONFIG["scale"] + OFFSET)
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "trainer_module.py").write_text(TRAINER_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    yield (imported := importlib.import_module("trainer_module"))
    if imported._connection:
        imported._connection.close()
    del sys.modules["trainer_module"]


def test_embedded_worker_gets_the_values_that_the_trainer_has_set(module):
    module.CONFIG["scale"], module.OFFSET, module.Rule._sign = 100, 5, -1
    pipeline = fp.range(3).map(module.transform)
    assert list(pipeline) == [-5, -105, -205]
    with Loader(pipeline, batch_size=3, processes=1) as loader:
        assert next(loader)["value"].tolist() == [-5, -105, -205]


@pytest.mark.slow
def test_embedded_worker_rejects_globals_and_code_that_it_cannot_reproduce(module):
    pipeline = fp.range(3).map(module.transform)
    module.CONFIG["values"] = (index for index in range(3))
    with pytest.raises(PipelineError, match="global 'CONFIG' of trainer_module was changed"):
        Loader(pipeline, batch_size=3, processes=1)
    del module.CONFIG["values"]
    Path(module.__file__).write_text(TRAINER_MODULE.replace("+ OFFSET", "-  OFFSET"))
    with pytest.raises(PipelineError, match="'transform' of trainer_module is not what importing"):
        Loader(pipeline, batch_size=3, processes=1)


@pytest.mark.slow
def test_changed_variable_of_a_function_pickled_by_value_invalidates_a_state(monkeypatch):
    environment = os.environ
    pipeline = fp.range(4).map(lambda index: int(environment["TEST_SCALE"]))
    monkeypatch.setenv("TEST_SCALE", "1")
    with Loader(pipeline, batch_size=4, processes=1) as loader:
        state = loader.get_state()
    monkeypatch.setenv("TEST_SCALE", "2")
    with (
        Loader(pipeline, batch_size=4, processes=1) as loader,
        pytest.raises(StateError, match="TEST_SCALE"),
    ):
        loader.set_state(state)


def read_number(directory, name):
    return int(Path(directory, name).read_text())


load_number = functools.cache(read_number)


def read_in_thread(directory, index):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(read_number, directory, "a").result()


def read_optional(directory, index):
    try:
        return read_number(directory, "b")
    except FileNotFoundError:
        return 1


def read_converted(directory, index):
    subprocess.run(["cp", directory / "a", target := directory / f"copy-{index % 2}"], check=True)
    return read_number(directory, "a") if target.read_text() else 0


READERS = {
    "each row": lambda directory, index: read_number(directory, "a"),
    "memoized": lambda directory, index: load_number(directory, "a"),
    "library": lambda directory, index: int(np.loadtxt(f"{directory}/a")),
    "thread": read_in_thread,
    "absent": read_optional,
    "listing": lambda directory, index: len(list(directory.iterdir())),
    "glob": lambda directory, index: len(list(directory.glob("[ab]"))),
    "variable": lambda directory, index: int(os.environ.get("TEST_" + str(len("a")), 1)),
    "subprocess": read_converted,
}


@pytest.mark.parametrize("name", READERS)
def test_cache_entry_is_valid_while_its_side_inputs_are_unchanged(tmp_path, monkeypatch, name):
    (directory := tmp_path / "side").mkdir()
    (directory / "a").write_text("1")
    function = functools.partial(READERS[name], directory)
    pipeline = fp.range(6, block_size=2).map(function).cache(tmp_path / "cache")

    def list_inodes():
        return [path.stat().st_ino for path in sorted(tmp_path.glob("cache/v1/*/*"))]

    assert list(pipeline) == [1] * 6
    inodes = list_inodes()
    (directory / "a").touch()
    assert list(pipeline) == [1] * 6 and list_inodes() == inodes
    for file_name in "ab":
        (directory / file_name).write_text("2")
    monkeypatch.setenv("TEST_1", "2")
    assert list(pipeline) == [2] * 6


def test_cache_sees_an_edit_to_one_of_many_data_files(tmp_path):
    for index in range(600):
        (tmp_path / str(index)).write_text("1")
    rows = fp.range(600, block_size=100).map(lambda index: read_number(tmp_path, str(index)))
    assert sum(rows.cache(tmp_path / "cache")) == 600
    (tmp_path / "590").write_text("11")
    assert sum(rows.cache(tmp_path / "cache")) == 610


@pytest.mark.slow
def test_declared_file_invalidates_a_state_although_only_a_later_block_reads_it(tmp_path):
    path = tmp_path / "late.txt"
    pipeline = fp.range(10**6).map(lambda index: int(path.read_text()) if index > 10**5 else 0)
    path.write_text("1")
    with Loader(pipeline, batch_size=4, processes=1) as loader:
        state = loader.get_state()
    path.write_text("2")
    with (
        Loader(pipeline, batch_size=4, processes=1) as loader,
        pytest.raises(StateError, match=r"late\.txt"),
    ):
        loader.set_state(state)
