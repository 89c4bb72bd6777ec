"""The pipelines that the workers run: feedline serve pipelines.py"""

import numpy as np

from feedline import pipeline as fp

TOKENIZER_PATH = "data/spiece.model"


def _tokenize_and_pack(documents, length):
    tokens = documents.tokenize("text", TOKENIZER_PATH, into="tokens", eos=True)
    return tokens.pack("tokens", length).next_token("tokens")


def text_train(length: int = 64, seed: int = 0) -> fp.Pipeline:
    """An endless mixture of prose and code, shuffled by `seed`, in rows of `length` tokens."""
    inputs = {}
    for name in ("manual", "code"):
        documents = fp.read_jsonl(f"data/{name}/train-*").shuffle(seed=seed).repeat()
        inputs[name] = _tokenize_and_pack(documents, length)
    return fp.mix(inputs, weights={"manual": 1, "code": 3})


def text_eval(length: int = 64) -> fp.Pipeline:
    """One epoch of held-out prose, in rows of `length` tokens."""
    return _tokenize_and_pack(fp.read_jsonl("data/manual/eval-*"), length)


def docstrings(epochs: int, seed: int = 0) -> fp.Pipeline:
    """`epochs` of function signatures (prompts) and docstrings (answers), shuffled by `seed`."""
    return (
        fp.read_jsonl("data/docstrings/train-*")
        .shuffle(seed=seed)
        .repeat(epochs)
        .tokenize("prompt", TOKENIZER_PATH, completion="answer", into="tokens", eos=True)
        .select("tokens", "loss_mask")
        .bucket("tokens", 16, lengths=[32, 64, 128], too_long="drop")
    )


def _scale_brightness(row, rng):
    return {**row, "image": (row["image"] * rng.uniform(0.6, 1)).astype(np.uint8)}


def digits_train(epochs: int, seed: int = 0) -> fp.Pipeline:
    """`epochs` of digit images, shuffled, cropped and dimmed at random by `seed`."""
    return (
        fp.read_images("data/digits/train")
        .shuffle(seed=seed)
        .repeat(epochs)
        .decode_image("image")
        .random_resized_crop("image", 16, scale=(0.75, 1), seed=seed)
        .random_map(_scale_brightness, seed=seed)
    )


def digits_eval() -> fp.Pipeline:
    """One epoch of held-out digit images, cropped at the center."""
    return fp.read_images("data/digits/eval").decode_image("image").center_crop("image", 16)
