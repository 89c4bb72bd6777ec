"""A prompt and its completion are one text, and the mask starts where the prompt ends."""

import io
import itertools
import json
import random

import pytest
import sentencepiece
import tokenizers
from tokenizers import models

from feedline import pipeline as fp

LLAMA = {
    "model_type": "bpe",
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
}


def tokenize_pairs(pairs, tokenizer, **options):
    rows = fp.from_items([{"p": prompt, "c": completion} for prompt, completion in pairs])
    return list(rows.tokenize("p", tokenizer, completion="c", **options))


def split_texts(texts):
    rng = random.Random(0)
    samples = [text[:60] for text in texts[:400]] + ["naïve 日本語 🙂 ok"] * 30
    split_offsets = [rng.randint(0, len(text)) for text in samples]
    return [
        (text[:offset], text[offset:]) for text, offset in zip(samples, split_offsets, strict=True)
    ]


@pytest.mark.parametrize("options", [{}, LLAMA, {**LLAMA, "byte_fallback": True}])
def test_sentencepiece_masks_agree_with_its_offsets(texts, tmp_path, options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts[:300]),
        model_writer=(content := io.BytesIO()),
        vocab_size=600,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    (tmp_path / "spiece.model").write_bytes(content.getvalue())
    model = sentencepiece.SentencePieceProcessor(model_proto=content.getvalue())
    pairs = split_texts(texts)
    for (prompt, completion), row in zip(pairs, tokenize_pairs(pairs, tmp_path), strict=True):
        encoded = model.encode_as_offset_mapping(prompt + completion)
        assert row["p"].tolist() == encoded["ids"]
        assert sorted(row["loss_mask"]) == row["loss_mask"].tolist()
        for id_, (start, stop), mask_value in zip(
            encoded["ids"], encoded["offsets"], row["loss_mask"], strict=True
        ):
            # Offsets are ambiguous for whitespace that is normalized, and for merged unknowns.
            if (prompt + completion)[start:stop].strip() and id_ != model.unk_id():
                assert mask_value == (stop > len(prompt)), (prompt, completion)


def build_vocabulary(symbols):
    return {symbol: index for index, symbol in enumerate(symbols.split())}


def write_tokenizer(directory, model, pre_tokenizer, decoder):
    spec = json.loads(tokenizers.Tokenizer(model).to_str())
    path = directory / "tokenizer.json"
    path.write_text(json.dumps({**spec, "pre_tokenizer": pre_tokenizer, "decoder": decoder}))
    return path


BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
# A model, its pre-tokenizer and decoder, and the expected prompt and completion tokens by text.
MODELS = {
    "byte_level": (
        lambda: models.BPE(
            build_vocabulary("a b Ġ Ċ ĊĊ Ġb ab Ã © ©Ã"),
            [("Ċ", "Ċ"), ("Ġ", "b"), ("a", "b"), ("©", "Ã")],
        ),
        *(BYTE_LEVEL, BYTE_LEVEL),
        {
            ("a", " b"): ("a", "Ġb"),
            ("a ", "b"): ("a", "Ġb"),
            ("ba", "ba"): ("b", "ab a"),
            ("a\n\n", "b"): ("a Ċ Ċ", "b"),
            ("é", "é"): ("Ã", "©Ã ©"),
            ("", "a"): ("", "a"),
            ("a", ""): ("a", ""),
        },
    ),
    "word_piece": (
        lambda: models.WordPiece(build_vocabulary("[UNK] a b ##a ##b ##c abc")),
        *({"type": "Whitespace"}, {"type": "WordPiece", "prefix": "##", "cleanup": True}),
        {
            ("a ", "b"): ("a", "b"),
            ("a", "b"): ("a", "##b"),
            ("b ab", "c a"): ("b", "abc a"),
            ("b a", "x"): ("b", "[UNK]"),
        },
    ),
    "metaspace": (
        lambda: models.Unigram(
            [(symbol, -1.0) for symbol in build_vocabulary("? ▁ a b c ▁a ▁b ▁ab bcc")], 0
        ),
        *(METASPACE, METASPACE),
        {
            ("b", "a"): ("▁b", "a"),
            ("a ", "b"): ("▁a", "▁b"),
            ("ab", "cc"): ("▁a", "bcc"),
        },
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_token_that_spans_the_boundary_belongs_to_the_completion(tmp_path, name):
    build_model, pre_tokenizer, decoder, expected = MODELS[name]
    path = write_tokenizer(tmp_path, build_model(), pre_tokenizer, decoder)
    model = tokenizers.Tokenizer.from_file(str(path)).compile()
    for pair, row in zip(expected, tokenize_pairs(expected, path, bos=90, eos=91), strict=True):
        ids, mask = row["p"][1:-1], row["loss_mask"][1:-1]
        parts = [
            " ".join(map(model.id_to_token, ids[selection].tolist())) for selection in (~mask, mask)
        ]
        assert tuple(parts) == expected[pair]
        assert (row["p"][[0, -1]].tolist(), row["loss_mask"][[0, -1]].tolist()) == (
            [90, 91],
            [0, 1],
        )


def test_separate_tokenization_joins_the_ids_of_each_text(corpus):
    model = sentencepiece.SentencePieceProcessor(str(corpus / "spiece.model"))
    prompt, completion = model.encode(["cla", "ss"])
    (row,) = tokenize_pairs([("cla", "ss")], corpus, separately=True)
    assert row["p"].tolist() == prompt + completion != model.encode("class")
    assert row["loss_mask"].tolist() == [False] * len(prompt) + [True] * len(completion)


@pytest.mark.slow
def test_gpt2_masks_agree_with_token_lengths(texts):
    model = tokenizers.Tokenizer.from_pretrained("openai-community/gpt2").compile()
    pairs = split_texts(texts)
    rows = tokenize_pairs(pairs, "openai-community/gpt2")
    for (prompt, completion), row in zip(pairs, rows, strict=True):
        # A byte-level token has one character for selection byte.
        stops = itertools.accumulate(map(len, model.tokenize(prompt + completion)))
        assert row["loss_mask"].tolist() == [stop > len(prompt.encode()) for stop in stops]
