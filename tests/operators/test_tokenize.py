"""tokenize gives exactly the ids of the tokenizer's library."""

import json

import pytest
import sentencepiece
import tokenizers
from tokenizers import models, pre_tokenizers

from feedline import pipeline as fp

UNUSUAL_TEXTS = [
    "",
    " ",
    "two  spaces\n\ttab",
    "naïve 日本語 🙂",
    "nul \0 byte",
    "a </s> <|endoftext|> b",
]


def encode_texts(texts, tokenizer, **options):
    rows = fp.from_items([{"text": text} for text in texts]).tokenize("text", tokenizer, **options)
    return [row["text"].tolist() for row in rows]


def test_sentencepiece_ids_match_the_library(corpus, texts):
    model = sentencepiece.SentencePieceProcessor(str(corpus / "spiece.model"))
    texts = texts[:500] + UNUSUAL_TEXTS
    assert encode_texts(texts, corpus / "spiece.model") == model.encode(texts)
    assert encode_texts(texts, corpus, bos=True, eos=True) == model.encode(
        texts, add_bos=True, add_eos=True
    )
    assert encode_texts(["a"], corpus, eos=0) == [[*model.encode("a"), 0]]


@pytest.fixture
def word_level(tmp_path):
    """A tokenizer that adds its own EOS, and was saved with truncation on."""
    tokenizer = tokenizers.Tokenizer(models.WordLevel({"a": 0, "b": 1, "?": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.truncation = tokenizers.Truncation(max_length=3)
    spec = json.loads(tokenizer.to_str())
    text, end = (
        {"Sequence": {"id": "A", "type_id": 0}},
        {"SpecialToken": {"id": "</s>", "type_id": 0}},
    )
    spec["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [text, end],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"</s>": {"id": "</s>", "ids": [3], "tokens": ["</s>"]}},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    return tmp_path / "tokenizer.json"


def test_hugging_face_adds_special_tokens_once_and_never_truncates(word_level):
    texts = ["a b c a b", ""]
    assert (
        encode_texts(texts, word_level)
        == encode_texts(texts, word_level, eos=True)
        == [[0, 1, 2, 0, 1, 3], [3]]
    )
    assert encode_texts(texts, word_level, special_tokens=False) == [[0, 1, 2, 0, 1], []]
    with pytest.raises(fp.PipelineError, match=r"which token is its BOS.*bos=1"):
        encode_texts(texts, word_level, bos=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "appended_ids"),
    [("openai-community/gpt2", [50256]), ("google-t5/t5-small", [])],
)
def test_hub_tokenizer_ids_match_the_library(texts, name, appended_ids):
    model = tokenizers.Tokenizer.from_pretrained(name).compile()
    expected = [model.encode(text).ids for text in texts + UNUSUAL_TEXTS]
    assert encode_texts(texts + UNUSUAL_TEXTS, name) == expected
    assert encode_texts(texts + UNUSUAL_TEXTS, name, eos=True) == [
        ids + appended_ids for ids in expected
    ]


@pytest.mark.slow
def test_hub_sentencepiece_ids_match_the_library(texts):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("google-t5/t5-small", "spiece.model")
    expected = sentencepiece.SentencePieceProcessor(path).encode(
        texts + UNUSUAL_TEXTS, add_eos=True
    )
    assert (
        encode_texts(texts + UNUSUAL_TEXTS, "google-t5/t5-small/spiece.model", eos=True) == expected
    )


@pytest.mark.parametrize(
    ("value", "message"),
    [(None, "is None, not text"), (7, "is 7, not text"), ("\ud800", "is not valid Unicode")],
)
def test_invalid_text_error_names_the_record(corpus, word_level, value, message):
    for tokenizer in (corpus, word_level):
        with pytest.raises(fp.PipelineError, match=f"record 1: field 'text' {message}"):
            encode_texts(["a", value], tokenizer)


def test_missing_or_invalid_tokenizer_is_rejected(tmp_path):
    for missing in ("missing/spiece.model", "tokenizer.json", tmp_path / "nothing"):
        with pytest.raises(fp.PipelineError, match="was not found"):
            encode_texts(["a"], missing)
    (tmp_path / "bad.model").write_text("no model")
    with pytest.raises(fp.PipelineError, match="is neither"):
        encode_texts(["a"], tmp_path / "bad.model")
