"""Each family of operators on in-memory records: the data and functions that all systems share."""

import functools

import numpy as np

BATCH_SIZE, LENGTH, SOURCE_COUNT, DOCUMENT_COUNT = 32, 2048, 30, 30_000
SMALL_ROW_BATCH_SIZE = 256
BUCKET_LENGTHS = [128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024, 1280, 1536, 2048]


@functools.cache
def generate_documents() -> list[dict]:
    """Returns token ids with the log-normal lengths of chats, without the padding ids 0 and 1."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(400), 0.8, DOCUMENT_COUNT).clip(4, LENGTH).astype(int)
    return [{"t": rng.integers(2, 32000, length, np.int32)} for length in lengths]


def get_range_size(once: bool) -> int:
    """Returns the size of the integer range: small if `once`, else practically endless."""
    return 20_000 if once else 10**9


def compute_features(value: int) -> dict:
    """Returns the row that the map function derives from `value`."""
    return {"x": value % 1000, "y": value * 0.5}


def passes_filter(row: dict) -> bool:
    """Returns whether `row` passes the filter, as three quarters do."""
    return row["x"] % 4 > 0
