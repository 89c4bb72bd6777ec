"""feedline demo"""

import gzip
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import click
import numpy as np
import xxhash

from feedline.client import Credentials, Loader

_VOCABULARY_SIZE, _SEQUENCE_LENGTH, _BATCH_SIZE = 2000, 512, 32
_DEVICE_COUNT, _FILE_COUNT = 4, 8

_PIPELINES = """\
# pipelines.py
from feedline import pipeline as fp

def train(length: int = 2048, seed: int = 0) -> fp.Pipeline:
    return (
        fp.read_jsonl("data/train-*.json.gz")
        .shuffle(seed=seed)
        .repeat()
        .tokenize("text", "spiece.model", into="tokens", eos=True)
        .pack("tokens", length)
        .next_token("tokens")
    )
"""


@click.command(context_settings={"show_default": True})
@click.option(
    "--steps",
    "step_count",
    default=2000,
    type=click.IntRange(2),
    help="Training steps in each run.",
)
@click.option(
    "--keep",
    "output_directory",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIRECTORY",
    help="Write the text, the tokenizer and pipelines.py to this new directory, and keep them.",
)
def demo(step_count: int, output_directory: Path | None) -> None:
    """Train on Python's own manual twice, killing a worker the second time.

    It needs no download and no accelerator.
    """
    if output_directory and output_directory.exists() and any(output_directory.iterdir()):
        raise click.UsageError(
            f"--keep is {output_directory}, which is not empty. Name a new directory."
        )
    import jax  # Imported here, because a worker must not import it.

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", _DEVICE_COUNT)
    with ExitStack() as stack:
        directory = output_directory or Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="feedline-"))
        )
        paragraph_count = _write_data(directory)
        click.echo(f"Wrote {paragraph_count} paragraphs of Python's manual, and a tokenizer.")
        workers = dict(stack.enter_context(_start_worker(directory)) for _ in range(2))
        click.echo(f"Started workers on {' and '.join(workers)}.")
        click.echo(
            f"Batches are {_BATCH_SIZE} x {_SEQUENCE_LENGTH} tokens, sharded over {_DEVICE_COUNT} "
            "devices."
        )
        click.echo("\nAn undisturbed run:")
        expected_digest = _train_model(list(workers), step_count, None)
        click.echo("\nThe same run, with a worker lost:")
        failover_digest = _train_model(list(workers), step_count, next(iter(workers.values())))
    if failover_digest != expected_digest:
        raise click.ClickException("The stream changed. This is a bug in Feedline.")
    click.echo(
        f"\nThe stream did not change: all {step_count} batches are the same, byte for byte."
    )


def _write_data(directory: Path) -> int:
    """Writes the text, a tokenizer and pipelines.py to `directory`. Returns the record count."""
    from pydoc_data.topics import topics

    import sentencepiece

    texts = [text for topic in topics.values() for text in topic.split("\n\n") if text.strip()]
    (directory / "data").mkdir(parents=True)
    for file_index in range(_FILE_COUNT):
        lines = (json.dumps({"text": text}) + "\n" for text in texts[file_index::_FILE_COUNT])
        compressed = gzip.compress("".join(lines).encode(), mtime=0)
        (directory / "data" / f"train-{file_index}.json.gz").write_bytes(compressed)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=(model := io.BytesIO()),
        vocab_size=_VOCABULARY_SIZE,
        minloglevel=2,
    )
    (directory / "spiece.model").write_bytes(model.getvalue())
    (directory / "pipelines.py").write_text(_PIPELINES)
    return len(texts)


@contextmanager
def _start_worker(directory: Path) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    command = [sys.executable, "-m", "feedline.cli", "serve", "pipelines.py"]
    with subprocess.Popen(
        [*command, "--port=0", "--processes=1", "--log-level=warning"],
        cwd=directory,
        # Credentials in the environment are meant for other workers.
        env={name: value for name, value in os.environ.items() if not name.startswith("FEEDLINE_")},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert process.stdout is not None
            if not (words := process.stdout.readline().split()):
                raise click.ClickException("A worker did not start; its output says why.")
            yield words[words.index("on") + 1], process
        finally:
            process.terminate()


def _train_model(
    workers: list[str], step_count: int, process_to_kill: subprocess.Popen[str] | None
) -> str:
    """Fits token frequencies to the stream, and returns a digest of all its batches."""
    import jax
    import jax.numpy as jnp

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))

    def compute_loss(logits: Any, batch: Any) -> Any:
        loss_mask = batch["targets_segmentation"] != 0
        return -(jax.nn.log_softmax(logits)[batch["targets"]] * loss_mask).sum() / loss_mask.sum()

    @jax.jit
    def run_train_step(logits: Any, batch: Any) -> Any:
        loss, gradient = jax.value_and_grad(compute_loss)(logits, batch)
        return logits - 10 * gradient, loss, (batch["inputs_segmentation"] != 0).sum()

    logits, digest, token_count, losses = jnp.zeros(_VOCABULARY_SIZE), xxhash.xxh3_64(), 0, []
    with Loader(
        "train",
        args={"length": _SEQUENCE_LENGTH},
        workers=workers,
        batch_size=_BATCH_SIZE,
        sharding=sharding,
        credentials=Credentials(),
    ) as loader:
        start_time = time.perf_counter()
        for step in range(step_count):
            if process_to_kill is not None and step == step_count // 2:
                process_to_kill.kill()
                click.echo(f"  killed {workers[0]} at step {step}")
            batch = next(loader)
            logits, loss, batch_token_count = run_train_step(logits, batch)
            for leaf in batch.values():
                digest.update(np.asarray(leaf).tobytes())
            token_count += int(batch_token_count)
            losses.append(float(loss))
        tokens_per_second = token_count / (time.perf_counter() - start_time)
        click.echo(
            f"  {tokens_per_second:,.0f} tokens a second, "
            f"loss {losses[0]:.3f} -> {losses[-1]:.3f}, "
            f"workers lost: {loader.stats().failovers}, stream digest {digest.hexdigest()}"
        )
    return digest.hexdigest()
