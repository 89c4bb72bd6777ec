import gzip
import io
import json
import os
from contextlib import ExitStack
from pydoc_data.topics import topics

import pytest
import sentencepiece

from harness import Worker

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"


@pytest.fixture(scope="session")
def texts():
    return [text for topic in topics.values() for text in topic.split("\n\n") if text.strip()]


@pytest.fixture(scope="session")
def corpus(tmp_path_factory, texts):
    """A directory of real text in uncompressed and gzip shards, with a SentencePiece model."""
    directory = tmp_path_factory.mktemp("corpus")
    for shard in range(4):
        indices = range(shard, len(texts), 4)
        data = "".join(
            json.dumps({"id": index, "text": texts[index]}) + "\n" for index in indices
        ).encode()
        name = f"train-{shard}.json.gz" if shard % 2 else f"train-{shard}.json"
        (directory / name).write_bytes(gzip.compress(data, mtime=0) if shard % 2 else data)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts[:800]),
        model_writer=(model := io.BytesIO()),
        vocab_size=500,
        minloglevel=2,
    )
    (directory / "spiece.model").write_bytes(model.getvalue())
    return directory


@pytest.fixture(scope="session")
def worker_processes():
    """Three workers for support/pipelines.py. Tests that inject faults start their own."""
    with ExitStack() as stack:
        yield [stack.enter_context(Worker()) for _ in range(3)]


@pytest.fixture(scope="session")
def workers(worker_processes):
    return [worker.address for worker in worker_processes]


@pytest.fixture(scope="session")
def tf():
    os.environ["NO_GCE_CHECK"] = "true"  # TensorFlow would otherwise query cloud metadata hosts.
    import tensorflow

    return tensorflow
