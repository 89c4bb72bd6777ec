"""What the digest of a function covers."""

from pathlib import PurePosixPath

import pytest

from feedline.core import digesting

BASE = """
import re
STOP = {"a", "the"}
PATTERN = re.compile("x+")
class Rule:
    minimum: int = 1
    def holds(self, word): return len(word[0:9]) > self.minimum
def helper(word): return Rule().holds(word) and word not in STOP and not PATTERN.match(word)
def clean(row, extra=0):
    class Inner:
        maximum = 7
    return [word for word in row[:Inner.maximum] if helper(word)]
LEARNING_RATE = 0.1
"""


def digest_source(code):
    scope = {"__name__": "mine"}
    exec(code, scope)
    return digesting.digest_code([scope["clean"]])[0]


@pytest.mark.parametrize(
    ("old", "new", "is_equal"),
    [
        ("import re", "# A comment.\n\nimport re", True),
        ("import re", "\n" * 300 + "import re", True),
        ("0.1", "0.1; Rule.__annotations__", True),
        ("0.1", "0.2", True),
        ('"a", "the"', '"the", "a"', True),
        ('"the"', '"an"', False),
        ("x+", "y+", False),
        ("int = 1", "int = 2", False),
        ("maximum = 7", "maximum = 8", False),
        ("[0:9]", "[0:8]", False),
        ("> self", ">= self", False),
        ("not in", "in", False),
        ("extra=0", "extra=1", False),
    ],
)
def test_the_digest_covers_what_a_function_refers_to_and_no_more(old, new, is_equal):
    assert (digest_source(BASE) == digest_source(BASE.replace(old, new))) == is_equal


@pytest.mark.parametrize("parts", [["/a/b/c.txt"], ["/a", "b", "c.txt"]])
def test_a_path_has_the_digest_that_saved_states_hold(parts):
    assert digesting.digest_data([PurePosixPath(*parts)]) == "e65eec858589ac0c"
