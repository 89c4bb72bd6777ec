"""The cases in tf.data, vectorized: only the read and the shuffle process single documents.

The pipeline has two halves, so that a service can run both or only `_make_compact_dataset`.
"""

import contextlib
import glob
import json
import random
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf

from benchmarks.systems import in_tfdata
from benchmarks.tokens import BATCH_SIZE, LENGTH
from benchmarks.tokens.in_numpy import concatenate_documents
from benchmarks.vocabularies import T5, VOCABULARIES, Vocabulary, load_encoder

BATCH_TOKENS = BATCH_SIZE * LENGTH
OPEN_FILE_COUNT = 16
SHUFFLE_DOCUMENTS = 10_000
READ_BUFFER_BYTES = 2**18

# Maps documents to their concatenated ids, and each document's length.
Decoder = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


@contextlib.contextmanager
def start_system(
    vocabulary: str | None,
    pattern: str,
    once: bool,
    remote: bool = False,
    expand_on_trainer: bool = False,
):
    """Yields a function that opens the packed batches of `pattern`.

    Args:
        vocabulary: A key of VOCABULARIES, or None if the files contain token ids.
        pattern: The TFRecord files.
        once: Whether to stop after one epoch.
        remote: Whether to run on a tf.data service.
        expand_on_trainer: Whether the service sends only uint16 tokens and segment offsets.
    """
    with in_tfdata.start_service(remote, "DYNAMIC") as distribute:
        dataset = _make_compact_dataset(VOCABULARIES.get(vocabulary), pattern, once, remote)
        dataset = (
            distribute(dataset).map(_expand_batch)
            if expand_on_trainer
            else distribute(dataset.map(_expand_batch))
        )
        yield in_tfdata.make_stream_opener(dataset)


def _make_compact_dataset(vocabulary: Vocabulary | None, pattern: str, once: bool, remote: bool):
    """Returns one element per batch: its uint16 tokens, and the start offsets of its segments."""
    files = sorted(glob.glob(pattern))
    random.Random(0).shuffle(files)
    decode, documents_per_chunk = _choose_decoder(vocabulary, remote)
    return (
        tf.data.Dataset.from_tensor_slices(files)
        .repeat(1 if once else None)
        # Parallel reads are slower here: they pass records between threads one by one.
        .interleave(
            lambda file: tf.data.TFRecordDataset(file, buffer_size=READ_BUFFER_BYTES),
            cycle_length=OPEN_FILE_COUNT,
        )
        .shuffle(SHUFFLE_DOCUMENTS, seed=0)
        .batch(documents_per_chunk)
        .map(
            lambda documents: _mark_starts(*decode(documents)),
            num_parallel_calls=tf.data.AUTOTUNE,
            deterministic=False,
        )
        .rebatch(BATCH_TOKENS)
        .map(_find_segments)
    )


def _choose_decoder(vocabulary: Vocabulary | None, remote: bool) -> tuple[Decoder, int]:
    """Returns the fastest decoder that supports `remote`, and its documents per call."""
    if vocabulary is None:
        return _decode_ids, 256
    if vocabulary.is_sentencepiece and (remote or vocabulary == T5):
        return _make_sentencepiece_decoder(vocabulary), 256
    if remote:  # A remote worker cannot call back into Python.
        return _make_graph_bpe_decoder(vocabulary), 64
    return _make_python_bpe_decoder(vocabulary), 1024


def _decode_ids(records):
    tokens = tf.io.decode_raw(tf.strings.reduce_join(records), tf.uint16)
    return tokens, tf.strings.length(records) // 2


def _make_sentencepiece_decoder(vocabulary: Vocabulary) -> Decoder:
    import tensorflow_text

    # The first is over twice as fast, but only supports unigram models.
    fast, general = (
        tensorflow_text.FastSentencepieceTokenizer,
        tensorflow_text.SentencepieceTokenizer,
    )
    model = Path(vocabulary.download()).read_bytes()
    tokenizer = (fast if vocabulary == T5 else general)(model, add_eos=True)
    return lambda texts: _flatten_ids(tokenizer.tokenize(texts))


def _make_graph_bpe_decoder(vocabulary: Vocabulary) -> Decoder:
    import keras_hub

    model = json.loads(Path(vocabulary.download()).read_bytes())["model"]
    # KerasHub's Python path, which a graph never takes, does not load with tokenizers 1.0.
    tokenizer = keras_hub.tokenizers.BytePairTokenizer(
        model["vocab"], model["merges"], _allow_python_workflow=False
    )

    def decode(texts):
        ids = tokenizer.tokenize(texts)
        return _flatten_ids(tf.concat([ids, tf.fill([tf.size(texts), 1], vocabulary.eos)], axis=1))

    return decode


def _make_python_bpe_decoder(vocabulary: Vocabulary) -> Decoder:
    encode = load_encoder(vocabulary)

    @tf.numpy_function(Tout=[tf.uint16, tf.int32], stateful=False)
    def tokenize(texts):
        return concatenate_documents(encode([text.decode() for text in texts]), vocabulary.eos)

    return lambda texts: tuple(tf.ensure_shape(part, [None]) for part in tokenize(texts))


def _flatten_ids(ids: tf.RaggedTensor):
    return tf.cast(ids.flat_values, tf.uint16), tf.cast(ids.row_lengths(), tf.int32)


def _mark_starts(tokens, lengths):
    starts = tf.cumsum(lengths, exclusive=True)[:, None]
    return tokens, tf.scatter_nd(starts, tf.ones_like(lengths, tf.bool), tf.shape(tokens))


def _find_segments(tokens, is_start):
    starts = tf.cast(tf.where(is_start)[:, 0], tf.int32)
    starts = tf.concat([starts, tf.range(0, tf.size(tokens), LENGTH)], axis=0)
    return tokens, tf.unique(tf.sort(starts)).y


def _expand_batch(tokens, starts):
    size = tf.size(tokens)
    lengths = tf.concat([starts[1:], [size]], axis=0) - starts
    rows = starts // LENGTH
    segments = tf.range(1, tf.size(starts) + 1) - tf.searchsorted(rows, rows)
    # One ragged range gives the segment in the high bits and the position in the low ones.
    codes = tf.ragged.range(segments * 2**16, segments * 2**16 + lengths).flat_values
    padding = [[0, BATCH_TOKENS - size]]
    shape = [BATCH_SIZE, LENGTH]
    return _add_targets(
        tf.reshape(tf.pad(tf.cast(tokens, tf.int32), padding), shape),
        tf.reshape(tf.pad(codes, padding), shape),
    )


def _add_targets(inputs, codes):
    segmentation = tf.bitwise.right_shift(codes, 16)
    position = tf.bitwise.bitwise_and(codes, 2**16 - 1)
    # Every row starts at position 0, so the value that wraps around to its end is masked.
    has_target = tf.minimum(tf.roll(position, -1, axis=1), 1)
    return {
        "inputs": inputs,
        "inputs_segmentation": segmentation,
        "inputs_position": position,
        "targets": tf.roll(inputs, -1, axis=1) * has_target,
        "targets_segmentation": segmentation * has_target,
        "targets_position": position,
    }
