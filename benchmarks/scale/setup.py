"""Creates the benchmark's files and tokenizer, and starts its workers."""

import contextlib
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from isal import igzip
from prometheus_client.parser import text_string_to_metric_families
from sentencepiece import sentencepiece_model_pb2

from benchmarks.scale import pipelines
from benchmarks.vocabularies import LLAMA


def write_shards(
    directory: Path, documents: list[str], suffix: str, file_count: int, file_bytes: int
) -> str:
    """Writes `file_count` JSONL files under `directory` unless they exist, and returns their glob.

    Each is a random sample of about `file_bytes` of `documents`, compressed if `suffix` ends in gz.
    """
    directory = directory / f"{file_count}-{file_bytes}-{suffix}"
    if not directory.exists():
        (staging_directory := directory.with_name("partial")).mkdir(parents=True, exist_ok=True)
        lines = [json.dumps({"text": text}, ensure_ascii=False).encode() for text in documents]
        record_count = file_bytes * len(lines) // sum(map(len, lines))
        for file_index in range(file_count):
            line_indices = np.random.default_rng(file_index).integers(len(lines), size=record_count)
            data = b"".join(lines[line_index] + b"\n" for line_index in line_indices)
            data = igzip.compress(data, mtime=0) if suffix.endswith("gz") else data
            (staging_directory / f"{file_index:04}.{suffix}").write_bytes(data)
        staging_directory.rename(directory)
    return str(directory / f"*.{suffix}")


def write_slow_sentencepiece(directory: Path) -> str:
    """Returns the path in `directory` of a BPE model whose unused piece forces the library path."""
    model = sentencepiece_model_pb2.ModelProto.FromString(Path(LLAMA.download()).read_bytes())
    model.pieces.add(piece="<unused>", type=model.SentencePiece.UNUSED)
    directory.mkdir(parents=True, exist_ok=True)
    (path := directory / "slow.model").write_bytes(model.SerializeToString())
    return str(path)


class WorkerProcess:
    """The address and metrics of the worker `process`. Waits until it is listening."""

    def __init__(self, process: subprocess.Popen) -> None:
        line, self.pid = process.stdout.readline(), process.pid
        self.address = re.search(r" on (\S+) with", line)[1]
        self._metrics_address = urlsplit(line.split()[-1]).netloc

    def get_metric(self, name: str) -> float:
        """Returns the sum of the metric `name` over all labels."""
        with contextlib.closing(HTTPConnection(self._metrics_address)) as connection:
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = [sample for family in families for sample in family.samples]
        return sum(sample.value for sample in samples if sample.name == f"feedline_worker_{name}")


@contextlib.contextmanager
def start_workers(worker_count: int) -> Iterator[list[WorkerProcess]]:
    """Yields `worker_count` workers with one compute process each, and then terminates them."""
    base_command = [sys.executable, "-m", "feedline.cli", "serve", pipelines.__file__]
    with contextlib.ExitStack() as stack:
        processes = []
        for _ in range(worker_count):
            command = [*base_command, "--port=0", "--processes=1"]
            processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            stack.callback(stack.enter_context(processes[-1]).terminate)
        yield list(map(WorkerProcess, processes))
