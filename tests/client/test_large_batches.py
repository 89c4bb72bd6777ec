"""Large batches, with every setting at its default."""

import numpy as np
import psutil
import pytest

from feedline import pipeline as fp
from feedline.client import Loader

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("batch_size", "row_bytes", "step_count"),
    [
        pytest.param(100, 50_000, 4, id="5 MB"),
        pytest.param(1, 5_000_000, 3, id="5 MB in one row", marks=slow),
        pytest.param(256, 800_000, 3, id="200 MB", marks=slow),
        pytest.param(2200, 1_000_000, 1, id="over 2 GiB", marks=slow),
    ],
)
def test_large_batches_arrive_intact(batch_size, row_bytes, step_count):
    if psutil.virtual_memory().available < 3.5 * batch_size * row_bytes:
        pytest.skip("not enough available memory for this batch size")

    def make_row(index):
        return {"x": np.arange(row_bytes // 4, dtype=np.int32) * np.int32(4099) ^ np.int32(index)}

    with Loader(fp.range(batch_size * step_count).map(make_row), batch_size=batch_size) as loader:
        for step, batch in enumerate(loader):
            assert batch["x"].nbytes == batch_size * row_bytes
            for index, values in enumerate(batch["x"], step * batch_size):
                assert np.array_equal(values, make_row(index)["x"])
        assert loader.step == step_count
