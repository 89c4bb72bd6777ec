"""Counts the requests and bytes that reading costs on each store, and times it with latency.

The stores are the tests' loopback servers. One process computes every block once, in order.
"""

import argparse
import io
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import isolation
from feedline import pipeline as fp
from feedline.core.interfaces import BlockContext
from feedline.ordering.windows import BlockId
from feedline.pipeline.pipeline import open_program
from feedline.storage.scratch_cache import ScratchCache

FILE_COUNT, RECORDS_PER_FILE, RECORD_BYTES = 2, 32_000, 2000
STORE_NAMES = {"s3": "S3", "gcs": "GCS", "http": "HTTP", "hf": "Hub"}
READERS = {
    "jsonl": fp.read_jsonl,
    "parquet": fp.read_parquet,
    "bin": lambda pattern: fp.read_tokens(pattern, RECORD_BYTES // 2, dtype="uint16"),
}


def generate_file(suffix: str) -> bytes:
    """Returns about 64 MB of incompressible records, in the format of `suffix`."""
    shape = (RECORDS_PER_FILE, RECORD_BYTES)
    letters = np.random.default_rng(0).integers(ord("a"), ord("z"), shape, np.uint8)
    if suffix == "bin":
        return letters.tobytes()
    texts = [row.tobytes().decode() for row in letters]
    if suffix == "jsonl":
        return "".join(
            f'{{"id": {index}, "text": "{text}"}}\n' for index, text in enumerate(texts)
        ).encode()
    output = io.BytesIO()
    table = pa.table({"id": range(len(texts)), "text": texts})
    pq.write_table(table, output, row_group_size=2000, compression="none", use_dictionary=False)
    return output.getvalue()


def read_all_blocks(suffix: str, pattern: str) -> float:
    """Returns the seconds to compute all blocks of `pattern`, in the format of `suffix`.

    Opening the source is not timed.
    """
    (chain,) = open_program(READERS[suffix](pattern)).chains
    with tempfile.TemporaryDirectory() as directory:
        scratch, start = ScratchCache(Path(directory)), time.perf_counter()
        block_ids = (BlockId(0, 0, index) for index in range(chain.reader.partition.block_count))
        row_count = sum(
            len(chain.compute(BlockContext(block_id, scratch))) for block_id in block_ids
        )
        seconds = time.perf_counter() - start
    if row_count != FILE_COUNT * RECORDS_PER_FILE:
        raise RuntimeError(f"read {row_count} rows; expected {FILE_COUNT * RECORDS_PER_FILE}")
    return seconds


def measure_store(kind: str, suffix: str, content: bytes, latency_seconds: float) -> str:
    """Returns the table row for `suffix` files of `content` on a store of `kind`.

    The store delays every request by `latency_seconds`.
    """
    # Not imported in the reading process, whose imports are its own.
    from tests.support import fake_object_stores

    class KeepAliveHandler(fake_object_stores.HANDLERS[kind]):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    fake_object_stores.compute_hashes(content)  # Outside the timed requests.
    files = {f"{index}.{suffix}": content for index in range(FILE_COUNT)}
    with fake_object_stores.serve_store(kind, files, KeepAliveHandler) as server:
        server.latency_seconds, server.page_size = latency_seconds, 1000
        names = f"{{0..{FILE_COUNT - 1}}}" if kind == "http" else "*"
        pattern = f"{server.root}/{names}.{suffix}"
        seconds = isolation.call_in_subprocess(read_all_blocks, suffix, pattern, timeout=120)
    gigabytes = FILE_COUNT * len(content) / 1e9
    counts = Counter(request_kind for request_kind, _ in server.requests)
    read_count = counts["read"] + counts["redirect"] + counts["cdn"]
    cells = [f"{count / gigabytes:,.0f}" for count in (read_count, counts["metadata"])]
    cells += [str(counts["list"]), f"{sum(server.sent) / 1e9 / gigabytes:.2f}"]
    cells.append(f"{gigabytes * 1e3 / seconds:.0f}")
    return f"| {suffix} | {STORE_NAMES[kind]} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.storage", description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=STORE_NAMES, default=list(STORE_NAMES))
    parser.add_argument("--files", nargs="+", choices=READERS, default=list(READERS))
    parser.add_argument("--latency-ms", type=float, default=30, help="added to every request")
    arguments = parser.parse_args()
    print(
        "| Files | Store | Reads per GB | Metadata requests per GB | List requests in all "
        f"| GB sent per GB | MB/s of one process at {arguments.latency_ms:g} ms |\n{'|---' * 7}|"
    )
    try:
        for suffix in arguments.files:
            content = generate_file(suffix)
            for kind in arguments.stores:
                print(measure_store(kind, suffix, content, arguments.latency_ms / 1e3), flush=True)
    except isolation.RunFailedError as failure:
        raise SystemExit(str(failure)) from None


if __name__ == "__main__":
    main()
