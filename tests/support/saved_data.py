"""The input files of the saved streams. Their bytes are part of the saved fingerprints.

Files whose bytes depend on a library's version are committed in saved_states/data.zip, and are
never written again. The others are generated on each run.
"""

import bz2
import gzip
import io
import json
import lzma
import os
import zipfile
import zlib
from pathlib import Path

import numpy as np

STATE_DIRECTORY = Path(__file__).parents[1] / "saved_states"
_DATA_ARCHIVE = STATE_DIRECTORY / "data.zip"
_MTIME_SECONDS = 1_700_000_000  # A cache key includes each file's mtime.
_WORDS = ["loss", "step", "token", "batch", "shard", "epoch", "model", "layer", "é"]


def make_record(index):
    tokens = list(range(index + 2, index + 3 + index * 7 % 11))
    return {
        "id": index,
        "text": " ".join(_WORDS[token * token % 9] for token in tokens),
        "tokens": tokens,
        "weights": [token % 2 for token in tokens],
    }


def write_data(directory):
    with zipfile.ZipFile(_DATA_ARCHIVE) as archive:
        archive.extractall(directory)
    for shard in range(3):
        ids = range(shard * 900, (shard + 1) * 900)
        records = (
            {"id": index, "tokens": list(range(index, index + 1 + index * 7 % 13))} for index in ids
        )
        (directory / f"{shard}.jsonl").write_bytes(_encode_jsonl(records))
    (directory / "many").mkdir()
    for shard in range(70):  # More groups than two shuffle rounds of the widest window.
        records = ({"id": shard * 6 + index} for index in range(6))
        (directory / "many" / f"{shard:02}.jsonl").write_bytes(_encode_jsonl(records))
    for path in directory.rglob("*"):
        os.utime(path, (_MTIME_SECONDS, _MTIME_SECONDS))
    return str(directory)


def append_to_archive(path, files):
    """Adds the `(name, content)` pairs whose names the zip archive does not have yet."""
    with zipfile.ZipFile(path, "a") as archive:
        for name, content in files:
            if name not in archive.namelist():
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)


def update_data_archive():
    records = [make_record(index) for index in range(40)]
    for generate in (_generate_text, _generate_binary, _generate_images, _generate_tokenizers):
        append_to_archive(_DATA_ARCHIVE, generate(records))


def _encode_jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def _generate_text(records):
    import pyarrow as pa

    yield "records/a.jsonl", _encode_jsonl(records[:25])
    yield "records/b.jsonl", _encode_jsonl(records[25:])
    yield "corrupt.json", _encode_jsonl(records[:3]) + b"{\n" + _encode_jsonl(records[3:])
    yield "compressed/a.jsonl.gz", gzip.compress(_encode_jsonl(records[:22]), mtime=0)
    yield "compressed/b.jsonl.zst", pa.compress(_encode_jsonl(records[22:28]), "zstd", asbytes=True)
    yield "compressed/c.jsonl.bz2", bz2.compress(_encode_jsonl(records[28:34]))
    yield "compressed/d.jsonl.xz", lzma.compress(_encode_jsonl(records[34:]))
    lines = "".join(f"{row['id']} {row['text']}\n" for row in records).encode()
    table = "".join(f'{row["id"]},{row["id"] / 4},"{row["text"]}"\n' for row in records)
    for name, content in (("lines.txt", lines), ("table.csv", f"id,score,text\n{table}".encode())):
        yield name, content
        yield f"{name}.gz", gzip.compress(content, mtime=0)
    yield "headerless.csv", table.replace(",", ";").replace('"', "'").encode()


def _generate_binary(records):
    import pyarrow as pa
    from pyarrow import parquet

    import source_helpers

    table = pa.Table.from_pylist(records)
    parquet.write_table(table, output := io.BytesIO(), row_group_size=15)
    yield "table.parquet", output.getvalue()
    yield "file.arrow", source_helpers.make_arrow_file(table, "file", "zstd")
    yield "stream.arrow", source_helpers.make_arrow_file(table, "stream")

    examples = [
        source_helpers.make_example(
            id=[row["id"]], text=[row["text"].encode()], tokens=row["tokens"]
        )
        for row in records
    ]
    frames = list(map(source_helpers.frame_record, examples))
    yield "examples.tfrecord", b"".join(frames)
    yield "compressed.tfrecord.gz", gzip.compress(b"".join(frames[:30]), mtime=0)
    yield "compressed.tfrecord.zlib", zlib.compress(b"".join(frames[30:]))
    arrays = [np.array(row["tokens"], "<u2").tobytes() for row in records]
    yield "raw.tfrecord", b"".join(map(source_helpers.frame_record, arrays))
    yield "examples.array_record", source_helpers.make_array_record(examples, "group_size:4")

    features = {
        "id": {"classLabel": {"numClasses": "40"}},
        "text": {"text": {}},
        "tokens": {"tensor": {"shape": {"dimensions": ["-1"]}, "dtype": "int32"}},
    }
    for name, content in (("tfrecord", b"".join(frames)), ("array_record", None)):
        splits = [{"name": "train", "shardLengths": ["40"]}]
        info = {"name": "things", "fileFormat": name, "splits": splits}
        prefix = f"tfds/things/{name}/1.0.0"
        yield f"{prefix}/dataset_info.json", json.dumps(info)
        yield f"{prefix}/features.json", json.dumps({"featuresDict": {"features": features}})
        content = content or source_helpers.make_array_record(examples)
        yield f"{prefix}/things-train.{name}-00000-of-00001", content

    members = [
        (f"{row['id']:02}.{suffix}", str(row[field]).encode())
        for row in records
        for suffix, field in (("cls", "id"), ("txt", "text"))
    ]
    yield "samples.tar", source_helpers.make_tar(members)
    yield "samples.tar.gz", gzip.compress(source_helpers.make_tar(members), mtime=0)

    index, tokens = source_helpers.make_megatron_files([[row["tokens"], [1]] for row in records])
    yield "megatron.idx", index
    yield "megatron.bin", tokens
    np.save(output := io.BytesIO(), np.arange(158, dtype="<u2"))
    yield "tokens.npy", output.getvalue()


def _generate_images(_):
    from sample_images import encode_image, make_image

    for index in range(6):
        image, suffix = make_image(16 + index, 24 - index, index), "png" if index == 5 else "jpeg"
        yield f"images/{'ab'[index % 2]}/{index}.{suffix}", encode_image(image, suffix.upper())


def _generate_tokenizers(records):
    import sentencepiece
    import tokenizers

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(row["text"] for row in records),
        model_writer=(model := io.BytesIO()),
        vocab_size=28,
        hard_vocab_limit=False,
        normalization_rule_name="identity",  # The default rule adds a table of 240 kB.
        minloglevel=2,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=3,
    )
    yield "sentencepiece/spiece.model", model.getvalue()
    vocabulary = {word: index for index, word in enumerate(["?", *_WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    yield "word_level/tokenizer.json", tokenizer.to_str()
    config = {"bos_token": "<s>", "eos_token": "</s>"}
    yield "word_level/tokenizer_config.json", json.dumps(config)
