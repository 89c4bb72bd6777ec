"""Random pipelines against plain Python lists. FEEDLINE_MODEL_SCALE multiplies their number."""

import json
import os
import random
import re

import pytest

from feedline import pipeline as fp
from feedline.client import Loader
from harness import list_rows, take
from reference_model import (
    BINARY_STEPS,
    MAX_RECORDS,
    SOURCES,
    STEPS,
    build_modelled,
    predict,
    write_data,
)

SCALE = int(os.environ.get("FEEDLINE_MODEL_SCALE", "1"))
# The steps that make order nodes interact with all others, so they are drawn more often.
STEP_NAMES = [*STEPS, *["take", "repeat", "shuffle", "cache"] * 3]
ADVICE = ("Write ", "per_block", "Zip sources", "use mix", "Leave cache() out")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("model"))


def generate_specification(rng, depth):
    specification = [rng.choice(SOURCES), rng.randint(0, MAX_RECORDS)]
    for _ in range(rng.randint(0, 2 + 2 * depth)):
        if depth and rng.random() < 0.3:
            name = rng.choice([*BINARY_STEPS, "concat"])
            specification.append([name, generate_specification(rng, depth - 1)])
        else:
            specification.append([rng.choice(STEP_NAMES), rng.randint(1, 4)])
    return specification


def generate_cases(seed, count, directory):
    """Yields the arguments of `count` pipelines that are not refused, with their checked rows."""
    rng, attempts = random.Random(seed), 0
    for _ in range(count):
        rows = None
        while rows is None:
            attempts += 1
            specification, expected, is_ordered = predict(generate_specification(rng, 2))
            block_size = rng.choice([1, 2, 7, 10_000])
            args = {
                "specification": specification,
                "block_size": block_size,
                "directory": directory,
            }
            rows = compute_rows(args) if len(expected) < 500 else None
        assert rows == expected if is_ordered else sorted(rows) == sorted(expected), args
        yield args, rows
    assert attempts < 3 * count, "too many pipelines were refused"


def compute_rows(args):
    """Returns the rows, or None if the pipeline is refused with advice on what to write instead."""
    try:
        return [int(row) for row in build_modelled(**args)]
    except fp.PipelineError as error:
        assert any(advice in str(error) for advice in ADVICE), args
        # Only these two have limits that apply to a stream of one block too.
        is_limited = re.search("cache|sample", json.dumps(args["specification"]))
        assert args["block_size"] < 10_000 or is_limited, args
        return None


@pytest.mark.parametrize("seed", range(SCALE))
def test_the_rows_are_those_of_the_model(directory, seed):
    for args, rows in generate_cases(seed, 300, directory):
        if "cache" in json.dumps(args["specification"]):
            assert compute_rows(args) == rows, f"the cached rows differ for {args}"


@pytest.mark.parametrize("seed", range(SCALE))
def test_workers_give_the_same_rows_and_resume(workers, directory, seed):
    rng = random.Random(seed)
    for args, expected in generate_cases(-1 - seed, 40, directory):
        batches, state = [], None
        for step_count in (rng.randint(0, 4), rng.randint(1, 4), 1000):
            options = {"args": args, "workers": workers[:2], "batch_size": rng.randint(1, 5)}
            with Loader("build_modelled", **options) as loader:
                if state:
                    loader.set_state(json.loads(state))
                batches += take(loader, step_count)
                state = json.dumps(loader.get_state())
        assert [row["value"] for row in list_rows(batches)] == expected, args
