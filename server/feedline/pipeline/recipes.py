"""Ready pipelines, made of the public operators."""

import os

from feedline.pipeline.pipeline import Pipeline

_TRAIN_DOCUMENTS, _EVAL_DOCUMENTS, _SHUFFLE_BUFFER = 4096, 24567, 128


def c4_mlperf_train(
    documents: Pipeline,
    tokenizer: str | os.PathLike[str],
    length: int = 2048,
    *,
    seed: int = 0,
    bos: bool = True,
    eos_id: int | None = None,
    pad_id: int = 0,
) -> Pipeline:
    """Returns one pass of MaxText's C4 MLPerf training input.

    Args:
        documents: Rows with a "text" field.
        tokenizer: As for `Pipeline.tokenize`.
        length: The number of tokens in a row.
        seed: The seed of the shuffle of token sequences.
        bos: Whether each document starts with the tokenizer's BOS.
        eos_id: The token that ends each document, by default the tokenizer's EOS.
        pad_id: The token that fills the end of a row.
    """
    sequences = _tokenize_and_split(documents, tokenizer, length, _TRAIN_DOCUMENTS, bos, eos_id)
    return _pack_and_format(
        sequences.shuffle(buffer_size=_SHUFFLE_BUFFER, seed=seed), length, eos_id, pad_id
    )


def c4_mlperf_eval(
    documents: Pipeline,
    tokenizer: str | os.PathLike[str] | None = None,
    length: int = 2048,
    *,
    bos: bool = True,
    eos_id: int | None = None,
    pad_id: int = 0,
) -> Pipeline:
    """Returns MaxText's C4 MLPerf evaluation input.

    The arguments are those of `c4_mlperf_train`. Without a `tokenizer`, `documents` must have
    pre-tokenized "ids", and `eos_id` is 1 by default.
    """
    if tokenizer is None:
        return _pack_and_format(documents.rekey({"targets": "ids"}), length, eos_id, pad_id)
    sequences = _tokenize_and_split(documents, tokenizer, length, _EVAL_DOCUMENTS, bos, eos_id)
    return _pack_and_format(sequences, length, eos_id, pad_id)


def _tokenize_and_split(
    documents: Pipeline,
    tokenizer: str | os.PathLike[str],
    length: int,
    document_count: int,
    bos: bool,
    eos_id: int | None,
) -> Pipeline:
    return (
        documents.rekey({"targets": "text"})
        .tokenize("targets", tokenizer, bos=bos, eos=True if eos_id is None else eos_id)
        .concat_documents("targets", document_count, per_block=True)
        .split("targets", length)
    )


def _pack_and_format(sequences: Pipeline, length: int, eos_id: int | None, pad_id: int) -> Pipeline:
    packed = sequences.pack("targets", length, split=False, in_order=True, pad_id=pad_id)
    return packed.mlperf_targets("targets", eos_id=eos_id)
