"""The cases on text and on token ids."""

import functools
from dataclasses import replace

import numpy as np

from benchmarks.case import PEERS, Case, Entry, Target
from benchmarks.systems import in_feedline
from benchmarks.tokens import BATCH_SIZE, outputs, shards


def _count_tokens(batch) -> int:
    return int(np.count_nonzero(np.asarray(batch["inputs_segmentation"])))


def _make_feedline_entry(name: str, files: str, args=None, **settings) -> Entry:
    pipeline = "tokens.in_feedline:packed"
    return in_feedline.make_entry(name, pipeline, BATCH_SIZE, args, files=files, **settings)


def _make_peer_entries(vocabulary: str | None) -> list[Entry]:
    args = {"vocabulary": vocabulary}

    def make_tfdata_entry(name: str, **options) -> Entry:
        return Entry(f"tfdata-{name}", "tokens.in_tfdata:start_system", args | options, "tfrecord")

    service = make_tfdata_entry("service", remote=True)
    if vocabulary == "gpt2":
        # KerasHub's BPE, the only one that runs in a graph, splits whitespace in its own way. Its
        # cache of words is slow to fill, and even then the wire format makes no difference.
        services = [replace(service, is_exact=False, warmup=45)]
    else:
        services = [
            service,
            make_tfdata_entry("service-compact", remote=True, expand_on_trainer=True),
        ]
    return [
        *services,
        make_tfdata_entry("local"),
        Entry("grain", "tokens.in_grain:start_system", args, "array_record"),
        Entry("pytorch", "tokens.in_pytorch:start_system", args, "mapped"),
    ]


def _make_case(
    name: str, vocabulary: str | None, entries: list[Entry], targets: list[Target]
) -> Case:
    kind = "text" if vocabulary else "ids"
    trainer_cpu_target = Target("feedline", ("tfdata-service*",), 0.2, "trainer_cpu")
    return Case(
        name,
        "token",
        _count_tokens,
        entries,
        [*targets, trainer_cpu_target],
        functools.partial(outputs.check_tokens, vocabulary),
        functools.partial(shards.prepare_shards, kind),
    )


def _make_text_case(name: str, vocabulary: str) -> Case:
    args = {"vocabulary": vocabulary}
    # Feedline switches to its compiled SentencePiece encoder after 5 s and 32 MB per process.
    make_entry = functools.partial(
        _make_feedline_entry, args=args, warmup={"t5": 8, "llama": 10, "gpt2": 3}[vocabulary]
    )
    entries = [
        make_entry("feedline", "parquet"),
        make_entry("feedline-jsonl", "jsonl"),
        make_entry("feedline-gzip", "jsonl.gz"),
        make_entry("feedline-tls", "parquet", interface="tls"),
        *_make_peer_entries(vocabulary),
        Entry("bound-library", "tokens.library:measure_bound", args, "jsonl"),
    ]
    targets = [Target(system, PEERS, 2) for system in ("feedline", "feedline-jsonl")]
    return _make_case(
        name, vocabulary, entries, [*targets, Target("feedline-tls", ("feedline",), 0.85)]
    )


def _make_ids_case() -> Case:
    entries = [
        _make_feedline_entry("feedline", "parquet"),
        _make_feedline_entry("feedline-tfrecord", "example.tfrecord"),
        _make_feedline_entry("feedline-mapped", "idx"),
        _make_feedline_entry("feedline-cache", "example.tfrecord", {"cache": True}, warmup=5),
        *_make_peer_entries(None),
    ]
    targets = [
        Target(system, ("tfdata-service*",), 2) for system in ("feedline", "feedline-tfrecord")
    ]
    targets += [
        Target(f"feedline-{system}", ("tfdata-local",), 2) for system in ("mapped", "cache")
    ]
    return _make_case("ids", None, entries, targets)


CASES = [
    _make_text_case("sentencepiece", "t5"),
    _make_text_case("sentencepiece_bpe", "llama"),
    _make_text_case("bpe", "gpt2"),
    _make_ids_case(),
]
