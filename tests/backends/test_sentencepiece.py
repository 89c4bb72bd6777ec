"""The compiled encoder returns exactly the sentencepiece library's ids, or falls back to it."""

import functools
import io
import os
import random
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece import sentencepiece_model_pb2

from feedline.backends.tokenization import tokenizer
from feedline.backends.tokenization.sentencepiece import (
    AdaptiveEncoder,
    adaptive_encoder,
    model,
    segment,
)
from feedline.backends.tokenization.sentencepiece.encoder import Encoder

PROSE = [text for topic in topics.values() for text in topic.split("\n\n")]
EDGE_CASES = [
    *"ab e.-=0\t\n\r\0\x01\x7f\x85\xa0\xa8é日本ｶﾞ가🙂",
    *"\u0301\u0308\u1100\u1161\u11a8\u200b\u2581\u3000\ufb01\ufdfa\ufeff\ufffd\U0010ffff",
    *[
        "  ",
        " the",
        "ing",
        "<s>",
        "<sep>",
        "> </",
        "<unk>",
        "<0x41>",
        "-" * 23,
        "a" * 24,
        "\0" * 24,
    ],
]
SYMBOLS = ["\n", "\n\n", "\u2581\u2581", "<sep>", "e.", "ing", "a b", ">\u2581</"]
SYMBOLS += ["本", "ｶ", "\ufb01 "]  # The default normalizer would change the last two.
SUPPORTED = {
    "default": {},
    "identity": {"normalization_rule_name": "identity", "remove_extra_whitespaces": False},
    "folded": {"normalization_rule_name": "nfkc_cf", "add_dummy_prefix": False},
    "bytes": {"byte_fallback": True, "vocab_size": 560, "split_digits": True},
    "phrases": {"split_by_whitespace": False, "split_by_unicode_script": False},
    "symbols": {"user_defined_symbols": SYMBOLS},
    "indents": {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True},
}
SUPPORTED |= {
    f"bpe_{name}": {**options, "model_type": "bpe"} for name, options in SUPPORTED.items()
}
SUPPORTED["like_llama"] = SUPPORTED["bpe_bytes"] | SUPPORTED["identity"] | SUPPORTED["indents"]
SUPPORTED["like_gemma"] = SUPPORTED["like_llama"] | {
    "add_dummy_prefix": False,
    "user_defined_symbols": SYMBOLS,
}
UNSUPPORTED = {
    "char": {"model_type": "char"},
    "word": {"model_type": "word"},
    "suffix": {"treat_whitespace_as_suffix": True},
}


@functools.cache
def train_model(name):
    options = {
        "vocab_size": 300,
        "normalization_rule_name": "nmt_nfkc",
        **(SUPPORTED | UNSUPPORTED)[name],
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE[:200] + ["é日本 \u0301 ---- .... 0000 aaaa"] * 20),
        model_writer=(file := io.BytesIO()),
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return file.getvalue()


def parse_model(content):
    return sentencepiece_model_pb2.ModelProto.FromString(content)


def load_library(content):
    return sentencepiece.SentencePieceProcessor(model_proto=content, num_threads=1)


def make_checker(content, cache_entries=4096):
    encoder, library = Encoder(model.read_model(content), cache_entries), load_library(content)

    def check_ids(texts):
        rows = encoder.encode(texts).to_rows(), library.encode_as_numpy(texts)
        for text, actual, expected in zip(texts, *rows, strict=True):
            assert np.array_equal(actual, expected), ascii(text[:200])

    return check_ids


def make_random_text(parts, count, seed=0):
    return "".join(random.Random(seed).choices(parts, k=count))


def list_all_characters(separator):
    characters = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
    return [
        separator.join(characters[start : start + 4096])
        for start in range(0, len(characters), 4096)
    ]


@pytest.mark.parametrize("name", SUPPORTED)
def test_ids_match_on_prose_and_edge_cases(name):
    check_ids = make_checker(train_model(name))
    check_ids(PROSE[::3])
    check_ids(["", *EDGE_CASES, *(a + b for a in EDGE_CASES for b in EDGE_CASES)])
    check_ids([make_random_text(EDGE_CASES, 12, seed) for seed in range(500)])
    check_ids(["".join(chr(a) + chr(b) for b in range(128)) for a in range(128)])
    check_ids([])


@pytest.mark.parametrize("name", ["default", "bytes", "bpe_default", "like_gemma"])
def test_ids_match_on_every_character(name):
    make_checker(train_model(name))(list_all_characters(""))


@pytest.mark.parametrize("cache_entries", [1, 1 << 16])
@pytest.mark.parametrize("name", ["default", "like_llama"])
def test_ids_of_long_documents_do_not_depend_on_the_cache_size(name, cache_entries):
    make_checker(train_model(name), cache_entries)(
        [make_random_text(PROSE, 6000)[: 1 << 20], "-" * 100_000]
    )


@pytest.mark.parametrize("noise", [0, 1e-5, 1e-3, 1e-1])
@pytest.mark.parametrize("weight", [3.3, 900.1])
def test_near_ties_follow_the_running_score(noise, weight):
    """All paths through a word tie except for `noise`. Large weights cause score resets."""
    proto, rng = parse_model(train_model("identity")), random.Random(0)
    del proto.pieces[3:]
    for piece in sorted(
        {make_random_text("ab", 1 + seed % 4, seed) for seed in range(60)} | {"\u2581"}
    ):
        proto.pieces.add(piece=piece, score=-weight * len(piece) + rng.gauss(0, noise))
    proto.pieces[-2].type = proto.pieces[-2].UNUSED
    proto.pieces[-3].type = proto.pieces[-3].USER_DEFINED
    words = [" " + make_random_text("aaabbb?", 1 + seed % 12, seed) for seed in range(300)]
    make_checker(proto.SerializeToString())([*words, make_random_text(words, 20_000), *words])


@pytest.mark.parametrize("seed", range(20))
def test_bpe_ids_match_for_random_ranks(seed):
    """Ranks tie, pieces outrank their parts, and some characters are not pieces."""
    proto, rng = parse_model(train_model("bpe_identity")), random.Random(seed)
    del proto.pieces[3:]
    for piece in sorted(
        {make_random_text("aabé\u2581", 1 + index % 5, 100 * seed + index) for index in range(90)}
    ):
        added = proto.pieces.add(piece=piece, score=rng.choice([-1e9, -2, -1, -0.0, 0.0, 0.5, 3]))
        added.type = rng.choices(
            [added.NORMAL, added.CONTROL, added.USER_DEFINED], [20, 2, seed % 2]
        )[0]
    words = [make_random_text("aaabbé ?", 1 + index % 40, index) for index in range(400)]
    make_checker(proto.SerializeToString())([*words, make_random_text(words, 500), *words])


@pytest.mark.parametrize("name", ["default", "bpe_default", "bpe_identity"])
def test_symbol_search_stops_at_the_match_limit(name):
    proto = parse_model(train_model(name))
    for count in range(1, 80):
        proto.pieces.add(piece="\t" * count, type=proto.pieces[0].USER_DEFINED)
    make_checker(proto.SerializeToString())(["\t" * count for count in range(200)])


@pytest.mark.parametrize("symbols", [[], ["bc", " x ", "  ", "éa", "x\u2581"]])
@pytest.mark.parametrize("collapse_spaces", [False, True])
def test_ids_match_with_custom_normalization_rules(tmp_path, collapse_spaces, symbols):
    rules = {
        "ab": "x",
        "abc": " y  z ",
        "b": "\u2581",
        "c": "",
        " a": "日",
        "é": "e\u2581 ",
        "q": "q" * 50,
    }
    lines = ("\t".join(" ".join(f"{ord(c):X}" for c in s) for s in rule) for rule in rules.items())
    (tmp_path / "rules.tsv").write_text("\n".join(lines))
    normalizer = sentencepiece.SentencePieceNormalizer(rule_tsv=str(tmp_path / "rules.tsv"))
    proto = parse_model(train_model("default"))
    proto.normalizer_spec.ParseFromString(normalizer.serialized_normalizer_spec())
    proto.normalizer_spec.add_dummy_prefix = proto.normalizer_spec.escape_whitespaces = True
    proto.normalizer_spec.remove_extra_whitespaces = collapse_spaces
    for symbol in symbols:
        proto.pieces.add(piece=symbol, type=proto.pieces[0].USER_DEFINED)
    content = proto.SerializeToString()
    make_checker(content)(
        [make_random_text("abc é\u2581x", seed % 9, seed) for seed in range(2000)] + ["q"]
    )
    assert Encoder(model.read_model(content), 1).encode(["q" * 1000]) is None


def test_ids_match_on_generated_text():
    checkers = [make_checker(train_model(name)) for name in SUPPORTED]
    parts = st.sampled_from(EDGE_CASES) | st.characters(codec="utf-8")

    @settings(max_examples=50, derandomize=True, database=None, deadline=None)
    @given(st.lists(st.lists(parts).map("".join), max_size=4))
    def check_all_models(texts):
        for check_ids in checkers:
            check_ids(texts)

    check_all_models()


@pytest.fixture
def immediate_compilation(monkeypatch):
    monkeypatch.setattr(adaptive_encoder, "MIN_CHARACTERS", 0)
    monkeypatch.setattr(adaptive_encoder, "MIN_SECONDS", 0)


def encode_adaptively(content):
    return AdaptiveEncoder(content, load_library(content)).encode(["some text"])


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_unsupported_models_fall_back_to_the_load_library(immediate_compilation, caplog, name):
    assert encode_adaptively(train_model(name)) is None
    assert not caplog.records


@pytest.mark.parametrize("name", ["symbols", "like_gemma"])
def test_the_self_check_accepts_any_library_version(immediate_compilation, monkeypatch, name):
    monkeypatch.setattr(sentencepiece, "__version__", "9.9.9")
    assert encode_adaptively(train_model(name)) is not None


def test_a_compile_error_is_logged_once(immediate_compilation, monkeypatch, caplog):
    def raise_compile_error(*_, **__):
        raise RuntimeError("LLVM rejected the module")

    monkeypatch.setattr(segment, "_segment_rows", raise_compile_error)
    encoder = AdaptiveEncoder(train_model("default"), load_library(train_model("default")))
    assert encoder.encode(["a"]) is encoder.encode(["b"]) is None
    assert ["LLVM rejected" in message for message in caplog.messages] == [True]


def test_a_library_that_treats_symbols_differently_fails_the_self_check(immediate_compilation):
    proto = parse_model(train_model("symbols"))
    (symbol,) = (piece for piece in proto.pieces if piece.piece == "<sep>")
    symbol.type = symbol.CONTROL
    library = load_library(proto.SerializeToString())
    assert AdaptiveEncoder(train_model("symbols"), library).encode(["a"]) is None


def test_a_library_with_other_ids_fails_the_self_check(immediate_compilation, caplog):
    assert (
        AdaptiveEncoder(train_model("default"), load_library(train_model("folded"))).encode(["a"])
        is None
    )
    assert "ids differ" in caplog.text


def test_a_tokenizer_returns_the_same_ids_before_and_after_compiling(tmp_path, monkeypatch):
    (tmp_path / "spiece.model").write_bytes(train_model("folded"))
    loaded, _ = tokenizer.load_tokenizer(str(tmp_path))
    texts = [*PROSE[:50], "", "🙂🙂", "\ufdfa"]
    expected = load_library(train_model("folded")).encode(texts)
    for characters, seconds, is_compiled in [(1e9, 0, False), (0, 1e9, False), (0, 0, True)]:
        monkeypatch.setattr(adaptive_encoder, "MIN_CHARACTERS", characters)
        monkeypatch.setattr(adaptive_encoder, "MIN_SECONDS", seconds)
        assert [ids.tolist() for ids in loaded.encode(texts, False)] == expected
        column = loaded.encode_column(texts, before=[0], after=[0, 2])
        assert [ids.tolist() for ids in column.to_rows()] == [[0, *ids, 0, 2] for ids in expected]
        assert column.values.dtype == np.int32
        assert (loaded.adaptive_encoder.encode(texts) is not None) == is_compiled
    with pytest.raises(ValueError, match="surrogates"):
        loaded.encode_column(["\ud800"])


def run_python(code, directory, **environment):
    (directory / "spiece.model").write_bytes(train_model("default"))
    setup = (
        "import sys\n"
        "from feedline.backends.tokenization.tokenizer import load_tokenizer\n"
        "tokenizer, _ = load_tokenizer(sys.argv[1])\n"
    )
    command = [sys.executable, "-c", setup + code, directory]
    subprocess.run(command, env=os.environ | environment, check=True)


def test_a_small_job_does_not_import_numba(tmp_path):
    code = "tokenizer.encode_column(['a b'] * 9999); assert 'numba' not in sys.modules"
    run_python(code, tmp_path)


def test_the_library_is_used_if_numba_cannot_be_imported(tmp_path):
    code = """
from feedline.backends.tokenization.sentencepiece import adaptive_encoder
adaptive_encoder.MIN_CHARACTERS = adaptive_encoder.MIN_SECONDS = 0
sys.modules["numba"] = None
assert tokenizer.encode_column(["some text"]).values.tolist() == tokenizer.model.encode("some text")
"""
    run_python(code, tmp_path)


@pytest.mark.slow
def test_compiling_needs_no_cache_directory_and_draws_no_random_numbers(tmp_path):
    code = """
import pickle, random, numpy
from feedline.backends.tokenization.sentencepiece import adaptive_encoder
adaptive_encoder.MIN_CHARACTERS = adaptive_encoder.MIN_SECONDS = 0
get_state = lambda: pickle.dumps((random.getstate(), numpy.random.get_state()))
before = get_state()
assert tokenizer.adaptive_encoder.encode(["a"]) is not None
assert get_state() == before
"""
    # This locator finds no directory unless NUMBA_CACHE_DIR names one.
    run_python(
        code, tmp_path, NUMBA_CACHE_LOCATOR_CLASSES="UserProvidedCacheLocator", NUMBA_CACHE_DIR=""
    )
    run_python(code, tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "cache"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["google-t5/t5-small/spiece.model", "FacebookAI/xlm-roberta-base/sentencepiece.bpe.model"],
)
def test_ids_match_with_published_models(name):
    check_ids = make_checker(tokenizer.load_tokenizer(name)[0].content, 1 << 16)
    check_ids(PROSE)
    check_ids([make_random_text(PROSE, 20_000), make_random_text(EDGE_CASES, 500_000)])
    check_ids([make_random_text(EDGE_CASES, 12, seed) for seed in range(20_000)])
    for separator in ("", " ", "e", "\u0301"):
        check_ids(list_all_characters(separator))
