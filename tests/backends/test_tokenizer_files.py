"""Special tokens come from the files in the tokenizer's directory: on disk, at a URL or the hub."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
import sentencepiece
import tokenizers
from huggingface_hub import constants
from tokenizers import models

from feedline import pipeline as fp

WORD_LEVEL = tokenizers.Tokenizer(models.WordLevel({"?": 0, "a": 1, "<a>": 2, "<b>": 3}, "?"))
FILES = {
    "tokenizer.json": WORD_LEVEL.to_str(),
    "config.json": json.dumps({"eos_token_id": 2}),
    "chat/tokenizer.json": WORD_LEVEL.to_str(),
    "chat/tokenizer_config.json": json.dumps({"eos_token": "<b>"}),
}


def encode_text(tokenizer, eos=True):
    (row,) = fp.from_items([{"text": "a"}]).tokenize("text", tokenizer, eos=eos)
    return row["text"].tolist()


class FileHandler(BaseHTTPRequestHandler):
    """Serves FILES with the headers of the hub's resolve endpoint."""

    def do_GET(self):
        content = FILES.get(self.path.partition("?")[0].partition("/main/")[2], "").encode()
        self.send_response(200 if content else 404)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("X-Repo-Commit", "1" * 40)
        if content:
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
        elif not self.path.startswith("/mirror/"):
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def server_url(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), FileHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield url
        server.shutdown()


def test_hub_subdirectories_load_online_and_offline(server_url, monkeypatch):
    expected = {"org/name": [1, 2], "org/name/chat": [1, 3], "org/name/chat/tokenizer.json": [1, 3]}
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert {name: encode_text(name) for name in expected} == expected


def test_a_mirror_may_answer_404_without_an_error_code(server_url):
    assert encode_text("mirror/name") == [1, 2]


def test_an_uncached_config_is_not_taken_as_absent(server_url, monkeypatch):
    assert encode_text("org/name/chat", eos=False) == [1]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(fp.PipelineError, match=r"downloading chat/tokenizer_config\.json"):
        encode_text("org/name/chat")


def test_a_tokenizer_and_its_configs_load_from_urls(server_url, tmp_path):
    for name, content in FILES.items():
        for root in (f"memory://{tmp_path.name}", f"file://{tmp_path}"):
            with fsspec.open(f"{root}/main/{name}", "w", auto_mkdir=True) as file:
                file.write(content)
    for root in (server_url, f"memory://{tmp_path.name}", f"file://{tmp_path}"):
        assert encode_text(f"{root}/main/") == [1, 2]
        assert encode_text(f"{root}/main/chat/tokenizer.json") == [1, 3]
    signed_url = f"{server_url}/main/chat/tokenizer.json?signature=secret"
    assert encode_text(signed_url) == [1, 3]
    assert "secret" not in fp.from_items([{"t": "a"}]).tokenize("t", signed_url).explain()
    with pytest.raises(fp.PipelineError, match=r"missing\.json' was not found"):
        encode_text(f"{server_url}/main/missing.json?signature=secret")


def test_config_files_set_the_eos_of_a_sentencepiece_model(corpus, tmp_path):
    path = shutil.copy(corpus / "spiece.model", tmp_path / "custom.model")
    model = sentencepiece.SentencePieceProcessor(str(path))
    added = {"added_tokens_decoder": {"700": {"content": "<end>"}}}
    for file_name, config, expected in [
        ("config.json", {"eos_token_id": 9}, model.eos_id()),
        ("special_tokens_map.json", {"eos_token": {"content": model.id_to_piece(8)}}, 8),
        ("tokenizer_config.json", {"eos_token": model.id_to_piece(7)}, 7),
        ("tokenizer_config.json", {"eos_token": "<end>", **added}, 700),
    ]:
        (tmp_path / file_name).write_text(json.dumps(config))
        assert encode_text(path)[-1] == expected
    for content, message in [
        ('{"eos_token": "<end>"}', "which token is its EOS"),
        ("{", "not JSON"),
    ]:
        (tmp_path / "tokenizer_config.json").write_text(content)
        with pytest.raises(fp.PipelineError, match=message):
            encode_text(path)
