"""Writes the examples' data into data/. It downloads nothing.

The text is Python's own manual and standard library, (c) the Python Software Foundation, under the
PSF License. The images are the copy in scikit-learn of "Optical Recognition of Handwritten Digits",
by E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
"""

import ast
import json
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import sentencepiece
from PIL import Image
from sklearn.datasets import load_digits

DATA_DIRECTORY = Path("data")
VOCABULARY_SIZE, SHARD_COUNT = 1024, 4


def write_splits(name, records):
    """Writes `records` to data/`name`: a tenth for evaluation, and the rest as training shards."""
    train = [record for index, record in enumerate(records) if index % 10]
    files = {f"train-{shard}": train[shard::SHARD_COUNT] for shard in range(SHARD_COUNT)}
    (DATA_DIRECTORY / name).mkdir(parents=True, exist_ok=True)
    for stem, file_records in {**files, "eval-0": records[::10]}.items():
        lines = (json.dumps(record) + "\n" for record in file_records)
        (DATA_DIRECTORY / name / f"{stem}.jsonl").write_text("".join(lines))


def write_text():
    """Writes the three text datasets, and trains a SentencePiece model on them."""
    manual = [text for topic in topics.values() for text in topic.split("\n\n") if text.strip()]
    # Some topics repeat others, which would leak training text into the evaluation.
    manual = list(dict.fromkeys(manual))
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-h]*.py"))
    nodes = (node for path in modules for node in ast.walk(ast.parse(path.read_bytes())))
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    code = list(dict.fromkeys(map(ast.unparse, functions)))
    prompt_answer_pairs = [
        {
            "prompt": f"def {node.name}({ast.unparse(node.args)}):",
            "answer": " " + docstring.split("\n\n")[0],
        }
        for node in functions
        if (docstring := ast.get_docstring(node))
    ]
    write_splits("manual", [{"text": text} for text in manual])
    write_splits("code", [{"text": text} for text in code])
    write_splits("docstrings", prompt_answer_pairs)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(manual + code),
        model_prefix=DATA_DIRECTORY / "spiece",
        model_type="bpe",
        vocab_size=VOCABULARY_SIZE,
        minloglevel=2,
    )


def write_digits():
    """Writes the digits as PNG files, in one directory per split and label."""
    digits = load_digits()
    for index, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        directory = DATA_DIRECTORY / "digits" / ("train" if index % 5 else "eval") / str(label)
        directory.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray((pixels * 255 / 16).astype(np.uint8))
        image.resize((32, 32), Image.Resampling.BICUBIC).save(directory / f"{index}.png")


if __name__ == "__main__":
    write_text()
    write_digits()
