"""The embedded worker under a real Jupyter kernel."""

import psutil
import pytest

from harness import has_exited, wait_until

pytestmark = pytest.mark.slow

IMPORTS = """
import dataclasses, functools
import jax
from jax.sharding import NamedSharding, PartitionSpec as P
from feedline import pipeline as fp
from feedline.client import Loader
"""
DEFINITIONS = """
@dataclasses.dataclass
class Config:
    scale: int = 2

@functools.cache
def config():
    return Config()

def scaled(k):
    return {"x": k * config().scale}
"""
OPEN_LOADER = """
sharding = NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), P("data"))
loader = Loader(fp.range(100).map(scaled), batch_size=4, sharding=sharding, processes=2)
"""
PRINT_BATCH = 'print(next(loader)["x"].tolist())'


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """A function that runs a cell and returns its output, and the kernel's process."""
    from jupyter_client.manager import start_new_kernel

    monkeypatch.setenv("HOME", str(tmp_path))
    manager, client = start_new_kernel(cwd=tmp_path)

    def run_cell(code):
        outputs = []
        client.execute_interactive(code, output_hook=outputs.append, timeout=120)
        contents = [output["content"] for output in outputs]
        return "".join(
            content.get("text") or content.get("evalue", "") for content in contents
        ).strip()

    yield run_cell, psutil.Process(manager.provisioner.pid)
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_cells_can_be_edited_and_run_again(kernel):
    run_cell, process = kernel
    assert [run_cell(code) for code in (IMPORTS, DEFINITIONS, OPEN_LOADER, PRINT_BATCH)] == [
        "",
        "",
        "",
        "[0, 2, 4, 6]",
    ]
    run_cell("state = loader.get_state()")

    # The same code in a new cell is the same stream.
    assert [run_cell(code) for code in (DEFINITIONS, OPEN_LOADER, "loader.set_state(state)")] == [
        ""
    ] * 3
    assert run_cell(PRINT_BATCH) == "[8, 10, 12, 14]"

    assert [run_cell(code) for code in (DEFINITIONS.replace("= 2", "= 3"), OPEN_LOADER)] == [""] * 2
    assert "allow=['build']" in run_cell("loader.set_state(state)")
    assert run_cell(PRINT_BATCH) == "[0, 3, 6, 9]"

    # Replaced loaders were never closed. The last error's traceback may hold one.
    run_cell(OPEN_LOADER)
    wait_until(lambda: len(process.children()) <= 2)


def test_error_shows_source_line_of_cell(kernel):
    run_cell, _ = kernel
    run_cell(IMPORTS)
    run_cell("def scaled(k):\n    return {'x': 1 // (k - 2)}")
    error = run_cell(OPEN_LOADER)
    assert "ZeroDivisionError" in error and "1 // (k - 2)" in error


def test_workers_exit_when_kernel_is_killed(kernel):
    run_cell, process = kernel
    assert [run_cell(code) for code in (IMPORTS, DEFINITIONS, OPEN_LOADER)] == [""] * 3
    children = process.children(recursive=True)
    process.kill()
    assert len(children) >= 3
    wait_until(lambda: all(map(has_exited, children)))
