"""The pipeline that the workers of this benchmark serve."""

import time

from feedline import pipeline as fp

SEQUENCE_LENGTH = 2048


def text(
    pattern: str,
    tokenizer: str,
    block_bytes: int | None = None,
    epochs: int = 1,
    sleep_seconds: float = 0,
) -> fp.Pipeline:
    """Returns shuffled documents, tokenized and packed into rows of SEQUENCE_LENGTH tokens.

    Args:
        pattern: A glob of JSONL files.
        tokenizer: The tokenizer's path.
        block_bytes: The block size, or None for the default.
        epochs: The number of epochs.
        sleep_seconds: A delay for each document, which slows a worker without using a core.
    """

    def delay_document(document: dict) -> dict:
        time.sleep(sleep_seconds)
        return document

    documents = fp.read_jsonl(pattern, block_bytes=block_bytes).shuffle(seed=0).repeat(epochs)
    documents = documents.map(delay_document) if sleep_seconds else documents
    tokens = documents.tokenize("text", tokenizer, into="tokens", eos=True)
    return tokens.pack("tokens", SEQUENCE_LENGTH).next_token("tokens")
