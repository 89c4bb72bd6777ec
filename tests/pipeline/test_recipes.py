"""MaxText's C4 MLPerf input, AXLearn's batches, and fine-tuning."""

import numpy as np
import pytest
import sentencepiece

from feedline import pipeline as fp
from feedline.client import Loader
from harness import join_batches, list_rows, to_python
from packing_helpers import extract_segments, make_documents


def make_sequences(*token_lists, key="t"):
    return fp.from_items([{key: token_list} for token_list in token_lists])


def get_column(rows, key="t"):
    return [row[key].tolist() for row in rows]


def test_c4_mlperf_eval_matches_reference_example():
    rows = list(
        fp.recipes.c4_mlperf_eval(
            make_sequences([5, 6, 1], [7, 8, 9, 1], [3, 4], key="ids"), length=8
        )
    )
    assert get_column(rows, "inputs") == [[5, 6, 1, 7, 8, 9, 1, 0], [3, 4, 0, 0, 0, 0, 0, 0]]
    assert get_column(rows, "targets") == [[6, 1, 7, 8, 9, 1, 0, 1], [4, 0, 0, 0, 0, 0, 0, 1]]
    for side in ("inputs", "targets"):
        assert get_column(rows, f"{side}_position") == [[0, 1, 2, 0, 1, 2, 3, 0], [0, 1] + [0] * 6]
        assert get_column(rows, f"{side}_segmentation") == [[1, 0, 1, 2, 2, 0, 0, 0], [1] + [0] * 7]
    assert {leaf.dtype for leaf in rows[0].values()} == {np.dtype(np.int32)}


def test_recipes_preserve_every_token(corpus, texts):
    model = sentencepiece.SentencePieceProcessor(str(corpus / "spiece.model"))
    tokens = [token for ids in model.encode(texts, add_bos=True, add_eos=True) for token in ids]
    source = fp.from_items([{"text": text, "url": "u"} for text in texts])
    options = {"tokenizer": corpus, "length": 128, "pad_id": -1}
    with Loader(fp.recipes.c4_mlperf_eval(source, **options), batch_size=64) as loader:
        rows = list_rows(loader)
        loader.reset()
        assert list_rows(loader) == rows
    assert [token for row in rows for token in row["inputs"] if token >= 0] == tokens
    loss_tokens = {
        token
        for row in rows
        for token, segment_id in zip(row["targets"], row["targets_segmentation"], strict=True)
        if segment_id
    }
    assert model.bos_id() in loss_tokens
    assert model.eos_id() not in loss_tokens
    train = get_column(fp.recipes.c4_mlperf_train(source, **options), "inputs")
    assert train != sorted(train) == sorted(row["inputs"] for row in rows)
    assert train != [row["inputs"] for row in rows]


def test_concatenating_and_splitting_keep_token_0():
    joined = make_sequences([5, 6, 1], [7, 0, 1], [], [], [8, 1]).concat_documents("t", 2)
    assert get_column(joined) == [[5, 6, 1, 7, 0, 1], [], [8, 1]]
    assert get_column(joined.split("t", 4)) == [[5, 6, 1, 7], [0, 1], [8, 1]]


def test_rekey_renames_and_drops_fields():
    rows = fp.from_items([{"text": "t", "url": "u"}])
    assert list(rows.rekey({"inputs": None, "targets": "text"})) == [{"targets": "t"}]
    assert list(rows.rekey({})) == list(rows)
    with pytest.raises(fp.PipelineError, match=r"no field 'txt', only \['text', 'url'\]"):
        list(rows.rekey({"a": "txt"}))


def test_in_order_packing_adds_no_row_at_window_boundary():
    rows = make_sequences([2, 3, 4], [5], [6], [7], [8]).pack("t", 4, split=False, in_order=True)
    assert get_column(rows) == [[2, 3, 4, 5], [6, 7, 8, 0]]


def test_segments_stay_aligned_across_keys():
    pairs = [([5, 6], [1]), ([], [2]), ([-1], [3]), ([7], [4, 4])]
    rows = fp.from_items([{"input_ids": a, "b": b} for a, b in pairs])
    rows = list(rows.pack(["input_ids", "b"], {"input_ids": 4, "b": 3}, split=False, pad_id=-1))
    assert get_column(rows, "input_ids") == [[5, 6, -1, -1], [7, -1, -1, -1]]
    assert get_column(rows, "input_ids_segmentation") == [[1, 1, 3, 0], [1, 0, 0, 0]]
    assert get_column(rows, "b_segmentation") == [[1, 2, 3], [1, 1, 0]]


@pytest.mark.parametrize("max_segments", [None, 2])
def test_unsplit_documents_stay_aligned_with_companions(max_segments):
    token_lists = make_documents(np.random.default_rng(0).integers(0, 17, 200))
    rows = fp.from_items(
        [{"t": token_list, "w": np.add(token_list, 0.5)} for token_list in token_lists],
        block_size=50,
    )
    rows = list(rows.pack("t", 16, split=False, companions="w", max_segments=max_segments))
    assert sorted(extract_segments(rows)) == sorted(filter(None, token_lists))
    assert all((row["w"] == (row["t"] + 0.5) * (row["t_segmentation"] > 0)).all() for row in rows)
    assert (max(row["t_segmentation"].max() for row in rows) == 2) == bool(max_segments)


@pytest.mark.parametrize("median", [150, 600, 1200])
def test_best_fit_fills_rows_of_chats(median):
    lengths = (
        np.random.default_rng(0).lognormal(np.log(median), 0.8, 6000).clip(8, 4096).astype(int)
    )
    rows = fp.from_items([{"t": np.ones(length, np.int32)} for length in lengths])
    row_count = sum(1 for _ in rows.pack("t", 4096, split=False).select("t"))
    assert lengths.sum() / (row_count * 4096) >= 0.99


def test_overlong_document_follows_too_long_policy():
    rows = make_sequences([1, 2], [3, 4, 5, 6])
    with pytest.raises(fp.PipelineError, match=r"record 1: 't' has length 4.*too_long='drop'"):
        list(rows.pack("t", 3, split=False))
    assert extract_segments(list(rows.pack("t", 3, split=False, too_long="drop"))) == [[1, 2]]
    assert extract_segments(list(rows.pack("t", 3, split=False, too_long="truncate"))) == [
        [1, 2],
        [3, 4, 5],
    ]
    with pytest.raises(ValueError, match="need split=False"):
        rows.pack("t", 3, too_long="drop")


@pytest.mark.parametrize("split", [False, True])
def test_loss_covers_only_completion(corpus, split):
    model = sentencepiece.SentencePieceProcessor(str(corpus / "spiece.model"))
    pairs = [("What is a class?", " An object."), ("", "Yes"), ("Why", "")]
    (row,) = (
        fp.from_items([{"q": prompt, "a": completion} for prompt, completion in pairs])
        .tokenize("q", corpus, completion="a", into="t", bos=True, eos=True)
        .pack("t", 64, split=split)
        .next_token("t")
    )
    loss_tokens = [
        row["targets"][row["targets_segmentation"] == segment_id].tolist()
        for segment_id in (1, 2, 3)
    ]
    assert loss_tokens == model.encode([completion for _, completion in pairs], add_eos=True)
    assert len(row) == 6


def test_whole_batches_repeat_as_in_axlearn():
    assert list(fp.range(1, 6).batch(2, drop_last=True).repeat(2)) == [[1, 2], [3, 4]] * 2


def test_post_batch_function_receives_global_batches_with_multiple_feeds(workers):
    streams = []
    for feed in range(2):
        args, options = (
            {"count": 7, "size": 4, "epochs": 2},
            {"batch_size": None, "feed": (feed, 2)},
        )
        with Loader("processed", args=args, workers=workers, **options) as loader:
            streams.append(list(loader))
    batches = to_python(list(map(join_batches, zip(*streams, strict=True))))
    assert [batch["first"] for batch in batches] == [[0] * 4, [4] * 4, [1] * 4, [5, 5, 0, 0]]
    assert [batch["x"] for batch in batches] == [
        [0, 1, 2, 3],
        [0, 1, 2, -4],
        [0, 1, 2, 3],
        [0, 1, 0, 0],
    ]
    assert batches[-1]["valid"] == [True, True, False, False]


def test_infinite_stream_is_batched_across_epochs():
    batches = iter(fp.range(10, block_size=3).shuffle().repeat().batch(4).map(tuple))
    rows = [row for _ in range(15) for row in next(batches)]
    epochs = np.reshape(rows, (6, 10)).tolist()
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 6
