"""Pipelines may be written with deferred annotations and lazy imports."""

import subprocess
import sys

import pytest

from feedline import pipeline as fp
from feedline.client import Loader
from harness import Worker

requires_lazy_imports = pytest.mark.skipif(
    sys.version_info < (3, 15), reason="lazy imports need Python 3.15"
)

EMBEDDED = """
from feedline import pipeline as fp
from feedline.client import Loader
with Loader(fp.range(3).map(scaled), batch_size=3, processes=1) as loader:
    print(next(loader)["value"].tolist())
"""
DEFERRED = """
import dataclasses, functools, typing
if typing.TYPE_CHECKING:
    from decimal import Decimal
@dataclasses.dataclass
class Scale:
    factor: Decimal = 2
    def apply(self, k: Decimal) -> Decimal: return self.factor * k
@functools.cache
def scale() -> Scale | Decimal: return Scale()
def scaled(k: Decimal) -> Decimal: return scale().apply(k)
"""
LAZY = """
lazy import helpers
lazy from helpers import FACTOR
def scaled(k): return helpers.plus(FACTOR * k)
"""
SERVED = """
lazy import absent
lazy from helpers import shared
from feedline import pipeline as fp
__all__ = ["shared"]
def train(early: bool = False) -> fp.Pipeline:
    if early:
        scaled(0)
    return fp.range(3).map(scaled)
def broken() -> fp.Pipeline:
    return fp.range(3).map(lambda k: absent.rule(k))
"""
HELPERS = """
from feedline import pipeline as fp
FACTOR = 2
def plus(k): return k + {}
def shared() -> fp.Pipeline: return fp.range(3)
"""


@pytest.mark.parametrize(
    "code", [DEFERRED, pytest.param(LAZY, marks=requires_lazy_imports)], ids=["deferred", "lazy"]
)
def test_script_functions_run_on_embedded_worker(tmp_path, code):
    (tmp_path / "helpers.py").write_text(HELPERS.format(0))
    (tmp_path / "script.py").write_text(code + EMBEDDED)
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"]) == b"[0, 2, 4]\n"


@requires_lazy_imports
def test_lazily_imported_code_is_served_and_fingerprinted(tmp_path):
    def read_batch(worker, name, **args):
        with Loader(name, args=args, workers=worker.address, batch_size=3) as loader:
            return next(loader)["value"].tolist(), loader.get_state()["identity"]

    identities = []
    for offset in (0, 10):
        (directory := tmp_path / str(offset)).mkdir()
        (directory / "helpers.py").write_text(HELPERS.format(offset))
        (directory / "served.py").write_text(LAZY + SERVED)
        with Worker(directory / "served.py") as worker:
            rows, identity = read_batch(worker, "train")
            assert rows == [offset, offset + 2, offset + 4]
            assert read_batch(worker, "train", early=True) == (rows, identity)
            assert read_batch(worker, "shared")[0] == [0, 1, 2]
            with pytest.raises(fp.PipelineError, match="No module named 'absent'"):
                read_batch(worker, "broken")
        identities.append(identity)
    assert identities[0] != identities[1]
