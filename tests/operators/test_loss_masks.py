"""Every operator keeps a loss mask aligned with its tokens."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from tokenizers import models, pre_tokenizers

import source_helpers
from feedline import pipeline as fp
from feedline.client import Loader
from feedline.pipeline.pipeline import open_program
from feedline.planner.fingerprint import compute_identity
from harness import list_rows, to_python, write_jsonl

# Prompts consist of PROMPT and completions of ANSWER, so every token's mask value is known.
PROMPT, ANSWER, EOS = 1, 2, 3
LENGTHS = [(2, 1), (1, 3), (3, 4), (0, 2), (2, 0), (1, 1), (4, 2)]
CHATS = [
    {"prompt": "q " * prompt, "answer": "a " * answer, "other": "a"} for prompt, answer in LENGTHS
]
TARGET_COUNT = sum(answer + 1 - (prompt == 0) for prompt, answer in LENGTHS)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    vocabulary = {"?": 0, "q": PROMPT, "a": ANSWER, "</s>": EOS}
    model = tokenizers.Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    model.pre_tokenizer = pre_tokenizers.Whitespace()
    directory = tmp_path_factory.mktemp("tokenizer")
    (directory / "tokenizer.json").write_text(model.to_str())
    (directory / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    return directory


def tokenize_chats(tokenizer, source=None, **options):
    source = source or fp.from_items(CHATS, block_size=3)
    return source.tokenize("prompt", tokenizer, completion="answer", into="t", eos=True, **options)


@pytest.fixture
def chats(tokenizer):
    return tokenize_chats(tokenizer)


def build_masked_rows(convert):
    documents = [[PROMPT] * prompt + [ANSWER] * answer + [EOS] for prompt, answer in LENGTHS]
    return [{"t": t, "loss_mask": [convert(token != PROMPT) for token in t]} for t in documents]


def assert_aligned(rows, key="t", mask="loss_mask", weight=1):
    assert rows
    for row in to_python(rows):
        assert row[mask] == [weight * (token in (ANSWER, EOS)) for token in row[key]]


def list_targets(rows):
    return [t for row in rows for t in row["targets"][row["targets_segmentation"] != 0].tolist()]


LAYOUTS = {
    "pack": lambda rows: rows.pack("t", 5, pad_id=-1),
    "pack_whole": lambda rows: rows.pack("t", 9, split=False, pad_id=-1),
    "pack_truncate": lambda rows: rows.pack("t", 4, split=False, too_long="truncate"),
    "pack_drop": lambda rows: rows.pack("t", 4, split=False, too_long="drop"),
    "pack_as_key": lambda rows: rows.pack(
        ["t", "loss_mask"], 4, split=False, too_long="truncate", pad_id=-1
    ),
    "pad": lambda rows: rows.pad("t", 9, pad_id=-1),
    "pad_truncate": lambda rows: rows.pad("t", 4, too_long="truncate"),
    "pad_drop": lambda rows: rows.pad("t", 4, too_long="drop"),
    "pad_both": lambda rows: rows.pad("t", 9, pad_id=-1).pad("loss_mask", 9, pad_id=-1),
    "pad_mask_first": lambda rows: rows.pad("loss_mask", 9, pad_id=-1).pad("t", 9),
    "split": lambda rows: rows.split("t", 3),
    "concat_documents": lambda rows: rows.concat_documents("t", 2, per_block=True),
    "map": lambda rows: rows.map(dict).pack("t", 5),
    "select": lambda rows: rows.select("t", "loss_mask").pack("t", 5),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_masks_stay_aligned_with_their_tokens(chats, layout):
    assert_aligned(list(LAYOUTS[layout](chats)))
    for convert, weight in ((int, 1), (bool, 1), (lambda flag: flag * 0.25, 0.25)):
        rows = fp.from_items(build_masked_rows(convert), block_size=3)
        assert_aligned(list(LAYOUTS[layout](rows)), weight=weight)


def test_padding_a_mask_again_records_its_unpadded_length(chats):
    rows = list(LAYOUTS["pad_both"](chats))
    assert [row["loss_mask_length"] for row in rows] == [sum(pair) + 1 for pair in LENGTHS]


@pytest.mark.parametrize("keys", ["t", ["t", "loss_mask"]])
def test_bucket_truncates_and_pads_the_mask(chats, keys):
    batches = chats.select("t", "loss_mask").bucket(keys, 2, lengths=[3, 5], too_long="truncate")
    with Loader(batches, batch_size=None, processes=1) as loader:
        rows = list_rows(loader)
    assert_aligned(rows)
    assert [row["t"][row["t_length"] - 1] for row in rows] == [EOS] * len(CHATS)
    for batch in batches.collate():
        assert np.array_equal(batch["loss_mask"], batch["t"] >= ANSWER)


PREPARATIONS = {
    "none": lambda rows, _: rows,
    "rekey": lambda rows, _: rows.rekey({"u": "t", "m": "loss_mask"}).rekey({"t": "u", "w": "m"}),
    "map": lambda rows, _: rows.map(dict),
    "cache": lambda rows, directory: rows.cache(directory),
    "map_cache": lambda rows, directory: rows.map(dict).cache(directory),
    "rekey_cache": lambda rows, directory: rows.rekey({"t": "t", "m": "loss_mask"}).cache(
        directory
    ),
    "one_block": lambda rows, _: rows.rekey({"t": "t", "m": "loss_mask"}).filter(bool).take(99),
}


@pytest.mark.parametrize("preparation", PREPARATIONS)
def test_only_completions_are_targets(tokenizer, tmp_path, preparation):
    chats = tokenize_chats(tokenizer, fp.read_jsonl(write_jsonl(tmp_path / "a.jsonl", CHATS)))
    packed = PREPARATIONS[preparation](chats, tmp_path / "cache").pack("t", 9, split=False)
    for _ in range(2):  # The second pass reads the cache.
        rows = list(packed.next_token("t"))
        assert len(rows[0]) == 6
        assert len(list_targets(rows)) == TARGET_COUNT
        assert PROMPT not in list_targets(rows)
    assert set(list_targets(packed.mlperf_targets("t"))) == {ANSWER}


def test_cache_preserves_a_user_mask(tmp_path):
    source = fp.from_items(build_masked_rows(int))
    stored = fp.read_jsonl(write_jsonl(tmp_path / "a.jsonl", build_masked_rows(int)))
    for rows in (source, stored, source.map(dict), source.select("t", "loss_mask")):
        list(rows.cache(tmp_path).select("t"))  # This fills entries that pack may then read.
        for _ in range(2):
            assert_aligned(list(rows.cache(tmp_path).pack("t", 5)))


def write_source(kind, path, rows):
    if kind == "jsonl":
        return fp.read_jsonl(write_jsonl(path, rows), block_bytes=200)
    if kind == "tfrecord":
        path.write_bytes(
            b"".join(
                source_helpers.frame_record(source_helpers.make_example(**row)) for row in rows
            )
        )
        return fp.read_tfrecord(path)
    table = pa.Table.from_pylist(rows)
    if kind == "parquet":
        pq.write_table(table, path)
        return fp.read_parquet(path, block_bytes=200)
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)
    return fp.read_arrow(path)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "arrow", "tfrecord"])
def test_column_pushdown_keeps_a_stored_mask(tmp_path, kind):
    rows = build_masked_rows(int) * 10
    masked = write_source(kind, tmp_path / "masked", rows)
    for layout in ("pack", "pack_whole", "split", "concat_documents"):
        assert_aligned(list(LAYOUTS[layout](masked)))
    # Reading the mask must not move the block boundaries that saved states refer to.
    assert (
        open_program(masked.pack("t", 5)).partitions
        == open_program(masked.select("t").pack("t", 5)).partitions
    )
    unmasked = write_source(kind, tmp_path / "unmasked", [{"t": row["t"]} for row in rows])
    assert all(len(row) == 3 for row in unmasked.pack("t", 5))


def test_joint_and_separate_tokenization_share_no_cache_entry(tokenizer, tmp_path):
    source = fp.from_items([{"prompt": "q", "answer": "a"}])
    for separately, expected in ((True, [PROMPT, ANSWER, EOS]), (False, [0, EOS])):
        (row,) = tokenize_chats(tokenizer, source, separately=separately).cache(tmp_path)
        assert row["t"].tolist() == expected


def test_fractional_weights_reach_the_loader():
    source = fp.from_items(build_masked_rows(lambda flag: flag * 0.25), block_size=3)
    pipeline = source.pack("t", 9, split=False, pad_id=-1).next_token("t")
    with Loader(pipeline, batch_size=2, processes=1) as loader:
        rows = list_rows(loader)
    assert rows == to_python(list(pipeline))
    assert sum(sum(row["targets_weights"]) for row in rows) == 0.25 * TARGET_COUNT
    for row in rows:
        assert row["targets_weights"] == [0.25 * bool(id_) for id_ in row["targets_segmentation"]]


@pytest.mark.parametrize("value", [2, -100, float("nan")])
def test_invalid_mask_values_are_rejected(value):
    rows = fp.from_items([{"t": [5, 6], "loss_mask": [0, value]}]).pack("t", 2).next_token("t")
    with pytest.raises(fp.PipelineError, match=f"'loss_mask' holds {value}"):
        list(rows)


@pytest.mark.parametrize(
    "drop_mask", [lambda rows: rows.select("t"), lambda rows: rows.map(lambda r: {"t": r["t"]})]
)
def test_a_dropped_mask_is_rejected(chats, drop_mask):
    packed = drop_mask(chats).pack("t", 9)
    with pytest.raises(fp.PipelineError, match=r"made for 't' was dropped.*loss_mask=False"):
        list(packed.next_token("t"))
    assert PROMPT in list_targets(packed.next_token("t", loss_mask=False))


def test_a_mask_of_another_length_is_never_dropped():
    rows = fp.from_items([{"t": [5, 6, 7], "u": [8], "loss_mask": [1]}])
    with pytest.raises(fp.PipelineError, match="'loss_mask' has 1 values for the 3 tokens of 't'"):
        list(rows.pack("t", 4))
    (row,) = rows.pad("t", 4).pad("u", 2)
    assert row["loss_mask"].tolist() == [1, 0]


@pytest.mark.parametrize("is_cached", [False, True])
def test_two_completions_have_two_masks(chats, tokenizer, tmp_path, is_cached):
    chats = chats.cache(tmp_path) if is_cached else chats
    pairs = chats.tokenize("prompt", tokenizer, completion="other", into="u", eos=True)
    for pipeline in (
        pairs,
        pairs.pack(["u", "t"], {"u": 4, "t": 6}, split=False, too_long="truncate"),
        pairs.pad("u", 7).pad("t", 9),
    ):
        assert_aligned(list(pipeline))
        assert_aligned(list(pipeline), "u", "u_loss_mask")
    assert len(list_targets(pairs.pack("u", 9, split=False).next_token("u"))) == 2 * len(CHATS) - 1


def test_a_stored_mask_is_not_overwritten(tokenizer):
    (row,) = tokenize_chats(tokenizer, fp.from_items([{**CHATS[0], "loss_mask": [7]}]))
    assert row["loss_mask"] == [7]
    assert_aligned([row], mask="t_loss_mask")


def test_rows_without_a_mask_count_in_full(chats, tokenizer):
    inputs = {"chats": chats.take(7), "text": fp.from_items([{"t": [7, 8, 9]}])}
    packed = {name: rows.pack("t", 9, split=False) for name, rows in inputs.items()}
    weights = {"chats": 1, "text": 1}
    one_block = {**inputs, "chats": tokenize_chats(tokenizer, fp.from_items(CHATS))}
    for rows in (fp.mix(packed, weights), fp.mix(one_block, weights).pack("t", 9, split=False)):
        targets = list_targets(rows.next_token("t"))
        assert len(targets) == TARGET_COUNT + 2
        assert set(targets) == {ANSWER, EOS, 8, 9}
    for order in itertools.permutations([{"t": [1]}, {"t": [1], "loss_mask": [0]}]):
        with pytest.raises((ValueError, fp.PipelineError), match="only some rows have 'loss_mask'"):
            list(fp.from_items(list(order)).batch(2).collate())


def test_truncation_keeps_only_a_requested_eos(tokenizer):
    def truncate_rows(rows, length=3):
        return [row["t"].tolist() for row in rows.pad("t", length, too_long="truncate")]

    source = fp.from_items([{"t": "q q a a a"}, {"t": "a"}])
    ended = source.tokenize("t", tokenizer, eos=True)
    assert truncate_rows(ended) == truncate_rows(ended.map(dict)) == [[1, 1, EOS], [2, EOS, 0]]
    assert sorted(truncate_rows(fp.sample({"a": ended}))) == truncate_rows(ended)
    assert truncate_rows(ended, 1) == [[EOS], [EOS]]
    assert truncate_rows(source.tokenize("t", tokenizer)) == [[1, 1, 2], [2, 0, 0]]
    assert truncate_rows(ended.split("t", 4))[0] == [1, 1, 2]
    mixed = fp.mix({"a": ended, "b": source.tokenize("t", tokenizer, eos=9)}, {"a": 1, "b": 1})
    assert sorted(truncate_rows(mixed)) == [[1, 1, EOS], [1, 1, 9], [2, EOS, 0], [2, 9, 0]]


def test_joint_tokenization_is_in_the_fingerprint_only_where_it_moves_rows(tokenizer):
    def has_same_fingerprint(extend):
        first, second = (
            compute_identity(
                open_program(extend(tokenize_chats(tokenizer, separately=flag)))
            ).sources
            for flag in (False, True)
        )
        return first == second

    assert has_same_fingerprint(lambda rows: rows.pad("t", 4, too_long="truncate"))
    for name in ("pack", "pack_whole", "pad_drop", "split"):
        assert not has_same_fingerprint(LAYOUTS[name])
    assert not has_same_fingerprint(lambda rows: rows.bucket("t", 2, max_length=9))
    assert not has_same_fingerprint(lambda rows: rows.filter(bool))
