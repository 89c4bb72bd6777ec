"""Compares `feedline profile` with a real run: `python -m benchmarks.estimates`.

The measured value is the CPU time per step of all of a worker's processes, as the kernel reports
it, while a Loader reads at full speed. The run fails if an estimate is more than 20% off.
"""

import gzip
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import sentencepiece

from feedline import pipeline as fp
from feedline.client import Loader

BATCH_SIZE, LENGTH, SECONDS = 32, 2048, 10
FEEDLINE_COMMAND = [sys.executable, "-m", "feedline.cli"]


def text(directory: str) -> fp.Pipeline:
    """Tokenizes and packs the text files in `directory`."""
    rows = fp.read_jsonl(f"{directory}/text-*", block_bytes=1 << 18).shuffle().repeat()
    return rows.tokenize("text", f"{directory}/text.model").pack("text", LENGTH).next_token("text")


def ids(directory: str) -> fp.Pipeline:
    """Packs the token id files in `directory`."""
    rows = fp.read_parquet(f"{directory}/ids-*").shuffle().repeat()
    return rows.pack("text", LENGTH).next_token("text")


def mixture(directory: str) -> fp.Pipeline:
    """Mixes the `text` and `ids` pipelines of `directory`."""
    return fp.mix({"text": text(directory), "ids": ids(directory)}, {"text": 1, "ids": 9})


def make_noise_image(index: int, rng: np.random.Generator) -> dict:
    """Returns a random image from `rng`, for any `index`."""
    return {"image": (rng.random((128, 128, 3)) * 255).astype(np.uint8)}


def function(directory: str) -> fp.Pipeline:
    """A pipeline whose cost is all in Python functions."""
    return fp.range(10**6).filter(lambda index: index % 3 > 0).random_map(make_noise_image)


def write_data(directory: Path) -> None:
    """Writes a tokenizer, text shards and token id shards to `directory`."""
    texts = [text for topic in topics.values() for text in topic.split("\n\n") if text.strip()]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_prefix=directory / "text",
        vocab_size=2000,
        minloglevel=2,
    )
    text_rng, rng = random.Random(0), np.random.default_rng(0)
    for shard in range(16):
        lines = (json.dumps({"text": " ".join(text_rng.choices(texts, k=8))}) for _ in range(400))
        (directory / f"text-{shard}.json.gz").write_bytes(
            gzip.compress("\n".join(lines).encode(), 1)
        )
        documents = [
            rng.integers(0, 32000, length, np.int32) for length in rng.integers(50, 1000, 2000)
        ]
        pq.write_table(pa.table({"text": documents}), directory / f"ids-{shard}.parquet")


def estimate_step_cost(name: str, args: dict) -> float:
    """Returns the CPU seconds per step that `feedline profile` gives for `name` with `args`."""
    command = [*FEEDLINE_COMMAND, "profile", __file__, name, f"--args={json.dumps(args)}", "--json"]
    report = json.loads(subprocess.check_output([*command, f"--batch-size={BATCH_SIZE}"]))
    return report["core_seconds_per_step"]


def measure_step_cost(name: str, args: dict) -> float:
    """Returns the CPU seconds per step that a worker uses for pipeline `name` with `args`."""
    command = [
        *FEEDLINE_COMMAND,
        "serve",
        __file__,
        "--port=0",
        "--processes=1",
        "--log-level=warning",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
        try:
            address = worker.stdout.readline().split(" on ")[1].split()[0]
            with Loader(name, args=args, workers=address, batch_size=BATCH_SIZE) as loader:
                server = psutil.Process(worker.pid)
                first = read_until_starved(loader, server, SECONDS)  # A warm-up.
                last = read_until_starved(loader, server, SECONDS)
        finally:
            worker.terminate()
    return (last[0] - first[0]) / (last[1] - first[1])


def read_until_starved(loader: Loader, server: psutil.Process, seconds: float) -> tuple[float, int]:
    """Returns the CPU seconds of `server` and its children, and the step of `loader`.

    It reads until they have used `seconds` more. Rows arrive one window at a time, so it stops
    after a long wait, when a window has just arrived.
    """
    processes = [server, *server.children()]

    def get_cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    end, max_wait = get_cpu_seconds() + seconds, 0.0
    while True:
        requested_at = time.monotonic()
        next(loader)
        waited = time.monotonic() - requested_at
        max_wait = max(0.999 * max_wait, waited)
        if waited >= max_wait / 3 and get_cpu_seconds() > end:
            return get_cpu_seconds(), loader.step


def main() -> None:
    errors = []
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(1) as pool:
        write_data(Path(directory))
        print("pipeline  estimated ms  real ms  error")
        for name in sys.argv[1:] or ("text", "ids", "mixture", "function"):
            # Side by side, since a shared machine's speed changes from minute to minute.
            estimate_future = pool.submit(estimate_step_cost, name, {"directory": directory})
            measured, estimate = (
                measure_step_cost(name, {"directory": directory}),
                estimate_future.result(),
            )
            errors.append(estimate / measured - 1)
            row = f"{name:9} {1000 * estimate:12.2f} {1000 * measured:8.2f} {errors[-1]:+6.0%}"
            print(row, flush=True)
    sys.exit("An estimate is more than 20% off." if max(map(abs, errors)) > 0.2 else 0)


if __name__ == "__main__":
    main()
