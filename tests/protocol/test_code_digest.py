"""The code digest covers everything that a function can observe, and nothing else."""

import importlib
import itertools
import sys

import pytest

from feedline import pipeline as fp
from feedline.core import digesting

HEADER = "import dataclasses, enum, functools, struct, sys, threading, types\nimport numpy as np\n"
HELPERS = "FACTOR = VALUE\ndef scale(x): return x * FACTOR\n"


@pytest.fixture
def load_function(tmp_path, monkeypatch):
    """Returns a function that imports `code` from a new directory, and returns its `transform`."""
    counter = itertools.count()

    def unload_modules():
        for name in [name for name in sys.modules if name.partition(".")[0] == "digested"]:
            del sys.modules[name]

    def import_transform(code, helpers=HELPERS, value="2"):
        unload_modules()
        (package := tmp_path / str(next(counter)) / "digested").mkdir(parents=True)
        for name, text in {"__init__": "", "steps": HEADER + code, "helpers": helpers}.items():
            (package / f"{name}.py").write_text(text.replace("VALUE", value))
        monkeypatch.syspath_prepend(package.parent)
        return importlib.import_module("digested.steps").transform

    yield import_transform
    unload_modules()


def hash_function(function):
    return digesting.digest_code([function])[0]


CALL = "\ndef transform(x): return "
OBSERVABLE = {
    "private attribute": "class A:\n _k = VALUE" + CALL + "x * A._k",
    "mangled attribute": "class A:\n __k = VALUE\n def __call__(s, x): return x * s.__k\n"
    "transform = A()",
    "slot": "class A:\n __slots__ = ('_k',)\na = A(); a._k = VALUE" + CALL + "x * a._k",
    "setter": "class A:\n k = property(lambda s: s.v, lambda s, x: setattr(s, 'v', x * VALUE))\n"
    "def transform(x):\n a = A(); a.k = x; return a.k",
    "cached property": "class A:\n @functools.cached_property\n def _k(s): return VALUE"
    + (CALL + "x * A()._k"),
    "metaclass": "class M(type):\n def k(c): return VALUE\nclass A(metaclass=M): pass"
    + (CALL + "x * A.k()"),
    "function attribute": CALL + "x * transform.k\ntransform.k = VALUE",
    "hidden state": "class A:\n def __getstate__(s): return {}\na = A(); a.k = VALUE"
    + CALL
    + "a.k",
    "unpicklable": "class A:\n def __reduce__(s): raise TypeError\na = A(); a.k = VALUE"
    + (CALL + "a.k"),
    "enum": "class E(enum.Enum):\n A = VALUE" + CALL + "E.A.value",
    "dataclass": "@dataclasses.dataclass\nclass A:\n k: int = VALUE" + CALL + "A().k",
    "mapping proxy": "T = types.MappingProxyType({'k': VALUE})" + CALL + "T['k']",
    "dict view": "T = {'k': VALUE}.values()" + CALL + "sum(T)",
    "struct": "S = struct.Struct('VALUEx')" + CALL + "S.size",
    "mask": "A = np.ma.masked_less([1, 5], VALUE)" + CALL + "A.count()",
    "set of functions": "S = {lambda: 1, lambda: VALUE}" + CALL + "sum(f() for f in S)",
    "single dispatch": "@functools.singledispatch\ndef f(x): pass\n"
    "f.register(int, lambda x: VALUE)" + CALL + "f(x)",
    "numba": "import numba\n@numba.njit\ndef f(x): return x * VALUE" + CALL + "f.py_func(x)",
    "globals": "K = VALUE" + CALL + "globals()['K']",
    "docstring that is read": "def f():\n 'VALUE'" + CALL + "f.__doc__",
    "lazy import": "def transform(x):\n import digested.helpers\n return digested.helpers.scale(x)",
    "import_module": "import importlib"
    + CALL
    + "importlib.import_module('digested.helpers').FACTOR",
    "lazy alias": "def transform(x):\n import digested.helpers as h\n return h.scale(x)",
    "relative import": "def transform(x):\n from .helpers import scale\n return scale(x)",
    "relative module": "def transform(x):\n from . import helpers\n"
    " return (lambda: helpers.FACTOR)()",
    "module in a closure": "def make():\n from . import helpers as h\n"
    " return lambda x: h.scale(x)\n"
    "transform = make()",
    "module as an argument": "from . import helpers\n"
    "transform = functools.partial(lambda m, x: m.scale(x), helpers)",
    "module in a class": "class A:\n from . import helpers" + CALL + "A.helpers.scale(x)",
    "getattr": "from . import helpers" + CALL + "getattr(helpers, 'sca' + 'le')(x)",
}


@pytest.mark.parametrize("name", OBSERVABLE)
def test_digest_changes_with_an_observable_value(load_function, name):
    digests, results = [], []
    for value in ("2", "2", "30"):
        function = load_function(OBSERVABLE[name], value=value)
        digests.append(hash_function(function))
        results.append(function(1))
    assert results[0] != results[2]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    "code",
    [
        "from . import helpers" + CALL + "helpers.scale(x)",
        "def transform(x):\n from .helpers import scale\n return scale(x)",
        "from . import helpers" + CALL + "getattr(helpers, 'scale')(x)",
    ],
)
def test_digest_ignores_comments_docstrings_and_line_breaks(load_function, code):
    before = "def scale(x):\n class A: k = 2.5\n y = x; z = y\n return max(y, z, A.k, None or 0)"
    after = (
        "'Module.'\n# Comment.\n\ndef scale(x):\n 'Function.'\n class A:\n  'Class.'\n  k = 2.5\n"
        " y = x\n z = y\n return max(\n  y,\n  z,\n  A.k,\n  None or 0)"
    )
    assert hash_function(load_function(code, before)) == hash_function(load_function(code, after))


def test_digest_ignores_unused_attributes_of_a_module(load_function):
    code, helpers = "from . import helpers" + CALL + "helpers.K", "K = 1\nLEARNING_RATE = VALUE"
    assert len({hash_function(load_function(code, helpers, value)) for value in "12"}) == 1


def test_digest_ignores_the_directory_of_the_code(load_function):
    code = "import pathlib\nA = pathlib.Path(__file__).parent / 'a'" + CALL + "A, __file__"
    assert hash_function(load_function(code)) == hash_function(load_function(code))


def test_digest_ignores_the_state_of_the_global_generators(load_function):
    imports = "from random import random\nfrom numpy.random import rand"
    function = load_function(imports + CALL + "random() + rand()")
    digest = hash_function(function)
    assert function(0) != function(0) and hash_function(function) == digest


def test_digest_covers_the_exception_table(load_function):
    inside = "def transform(x):\n try:\n  int(x)\n  len(x)\n except TypeError: return 0"
    outside = "def transform(x):\n int(x)\n try:\n  len(x)\n except TypeError: return 0"
    assert hash_function(load_function(inside)) != hash_function(load_function(outside))


def test_cache_rejects_an_opaque_value_but_accepts_a_lock(load_function, tmp_path):
    function = load_function("L = threading.Lock()" + CALL + "L and sys.stderr and x")
    assert list(fp.range(2).map(function).cache(tmp_path / "cache")) == [0, 1]
    function = load_function("G = (k for k in range(9))" + CALL + "G and x")
    assert list(fp.range(2).map(function)) == [0, 1]
    with pytest.raises(fp.PipelineError, match=r"builtins\.generator in 'G'"):
        list(fp.range(2).map(function).cache(tmp_path / "cache"))


def test_digest_of_no_functions_matches_stored_states():
    assert digesting.digest_code([]) == ("e0ceb316cb91070d", set())
