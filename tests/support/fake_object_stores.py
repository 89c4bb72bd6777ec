"""A web server, S3, GCS and the Hugging Face hub on loopback, with the failures of real ones."""

import base64
import hashlib
import json
import os
import re
import socket
import ssl
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

import fsspec
import google_crc32c
import xxhash

from feedline.storage import object_store, store_clients


@contextmanager
def run_server(server):
    """Runs the HTTP `server` in a thread for the duration of the context, and yields it."""
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


@lru_cache(maxsize=256)
def compute_hashes(data):
    """Returns the ETag, CRC32C and SHA-256 of `data`, in the stores' encodings."""
    crc = base64.b64encode(google_crc32c.value(data).to_bytes(4, "big")).decode()
    return {
        "etag": xxhash.xxh3_64_hexdigest(data),
        "crc": crc,
        "sha": hashlib.sha256(data).hexdigest(),
    }


class HttpHandler(BaseHTTPRequestHandler):
    """Serves `server.files`. Each request takes the next of `server.faults`.

    A fault is None, an HTTP status, or "cut" for a truncated body.
    `server.failing_prefixes` gives the status of listings that would include a directory, and
    `server.token`, if set, must be in the Authorization header.
    """

    def do_GET(self):
        self.send_object(unquote(urlsplit(self.path).path[1:]))

    def do_HEAD(self):
        self.do_GET()

    def send_object(self, name):
        data = self.server.files.get(name)
        has_tag = self.server.tags and data is not None
        headers = {"ETag": f'"{compute_hashes(data)["etag"]}"'} if has_tag else {}
        self.send_reply(data, "read" if self.command == "GET" else "metadata", headers)

    def send_reply(self, data, kind, headers=(), status=200):
        server = self.server
        server.headers = self.headers
        server.requests.append((kind, self.path))
        time.sleep(server.latency_seconds)
        fault = next(server.faults, None)
        server.counts[fault] += 1
        if (
            server.token
            and kind != "cdn"
            and server.token not in str(self.headers["Authorization"])
        ):
            fault = self.expired_token_status
        if data is None or isinstance(fault, int) or status >= 400:
            return self.send_failure(fault or (404 if status == 200 else status))
        byte_range = server.ranges and re.match(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        headers = dict(headers)
        if byte_range and status == 200:
            start, stop = int(byte_range[1]), min(int(byte_range[2]) + 1, len(data))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            status, data = 206, memoryview(data)[start:stop]
        if self.command != "HEAD":
            server.sent.append(len(data))
        return self.send_body(status, data, headers, is_truncated=fault == "cut")

    expired_token_status = 403

    def send_failure(self, status):
        self.send_body(status, b"", self.server.failure_headers)

    def send_body(self, status, data, headers=(), is_truncated=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if is_truncated else data)

    def list_names(self, prefix, delimiter):
        """Returns the HTTP status, and the sorted keys and common prefixes."""
        status = 200
        for failing, failure in self.server.failing_prefixes.items():
            if prefix.startswith(failing) or (not delimiter and failing.startswith(prefix)):
                status = failure
        suffixes = [name[len(prefix) :] for name in self.server.files if name.startswith(prefix)]
        entries = (
            "".join(suffix.partition(delimiter)[:2]) if delimiter else suffix for suffix in suffixes
        )
        return status, sorted({prefix + entry for entry in entries})

    def select_page(self, names, token):
        """Returns a page and the next token. The second page is empty, as a real one may be."""
        page_index, size = int(token or 0), self.server.page_size
        start = size * max(page_index - 1, 0)
        self.server.counts["pages"] += page_index > 0
        next_token = str(page_index + 1) if start + size < len(names) or page_index == 1 else None
        return [] if page_index == 1 else names[start : start + size], next_token

    def log_message(self, *_):
        pass


class GcsBucket(HttpHandler):
    """The calls of Google's JSON API that read a bucket named "data"."""

    def do_GET(self):
        address = urlsplit(self.path)
        name = unquote(address.path.partition("/b/data/o/")[2])
        query = dict(parse_qsl(address.query))
        if not name:
            return self._send_listing(**query)
        item = self._describe_object(name)
        if not address.path.startswith("/download/"):
            return self.send_reply(item and json.dumps(item).encode(), "metadata")
        exists = item and query.get("generation") in (None, item["generation"])
        return self.send_reply(self.server.files[name] if exists else None, "read")

    def _describe_object(self, name):
        if (data := self.server.files.get(name)) is None:
            return None
        hashes = compute_hashes(data)
        item = {"kind": "storage#object", "bucket": "data", "name": name, "size": str(len(data))}
        item |= {"crc32c": hashes["crc"], "generation": str(int(hashes["etag"][:12], 16))}
        return item | self.server.metadata

    def _send_listing(self, prefix="", delimiter="", pageToken="", **_):
        status, names = self.list_names(prefix, delimiter)
        names, token = self.select_page(names, pageToken)
        directories = [
            name for name in names if delimiter and name.endswith(delimiter) and name != prefix
        ]
        page = {"kind": "storage#objects", "prefixes": directories, "nextPageToken": token}
        page["items"] = [self._describe_object(name) for name in names if name not in directories]
        body = json.dumps({key: value for key, value in page.items() if value})
        self.send_reply(body.encode(), "list", status=status)


class S3Bucket(HttpHandler):
    """ListObjectsV2, HeadObject and GetObject of a bucket named "data"."""

    expired_token_status = 400

    def do_GET(self):
        address = urlsplit(self.path)
        if name := unquote(address.path).removeprefix("/data").removeprefix("/"):
            return self.send_object(name)
        query = dict(parse_qsl(address.query))
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        status, names = self.list_names(prefix, delimiter)
        names, token = self.select_page(names, query.get("continuation-token"))
        xml = f"<IsTruncated>{'true' if token else 'false'}</IsTruncated>"
        if token:
            xml += f"<NextContinuationToken>{token}</NextContinuationToken>"
        for name in names:
            if delimiter and name.endswith(delimiter) and name != prefix:
                xml += f"<CommonPrefixes><Prefix>{escape(name)}</Prefix></CommonPrefixes>"
            else:
                data = self.server.files[name]
                xml += f"<Contents><Key>{escape(name)}</Key><Size>{len(data)}</Size>"
                xml += f'<ETag>"{compute_hashes(data)["etag"]}"</ETag></Contents>'
        body = f"<ListBucketResult>{xml}</ListBucketResult>".encode()
        return self.send_reply(body, "list", status=status)

    def send_failure(self, status):
        codes = {400: "ExpiredToken", 403: "AccessDenied", 404: "NoSuchKey"}
        code = codes.get(status, "ServiceUnavailable")
        self.send_body(
            status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        )


class Hub(HttpHandler):
    """The data set org/data. A file of 1 kB or more is in LFS, and is redirected to a CDN."""

    def do_GET(self):
        address = urlsplit(self.path)
        path, query = unquote(address.path), dict(parse_qsl(address.query))
        if path.startswith("/cdn/"):
            return self.send_reply(
                self.server.files.get(path[5:]), "cdn", {"ETag": '"another-hash"'}
            )
        if not re.match("(/api)?/datasets/org/data($|/)", path):
            return self.send_body(404, b"", {"X-Error-Code": "RepoNotFound"})
        if match := re.search(r"/resolve/(?:main|v1)/(.*)", path):
            return self._send_file(match[1])
        if match := re.search(r"/tree/(?:main|v1)/?(.*)", path):
            return self._send_tree(f"{match[1]}/" if match[1] else "", query)
        return self.send_reply(json.dumps({"id": "org/data", "sha": "a" * 40}).encode(), "metadata")

    def do_POST(self):
        form = parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode())
        names = [value for key, value in form if key == "paths"]
        names = [name if name in self.server.files else f"{name}/" for name in names]
        existing_names = [
            name for name in names if any(path.startswith(name) for path in self.server.files)
        ]
        self.send_reply(
            json.dumps(list(map(self._describe_entry, existing_names))).encode(), "metadata"
        )

    def _send_file(self, name):
        if name not in self.server.files:
            return self.send_reply(None, "read")
        entry = self._describe_entry(name)
        if "lfs" not in entry:
            return self.send_reply(self.server.files[name], "read", {"ETag": f'"{entry["oid"]}"'})
        location = f"{self.server.url}/cdn/{quote(name)}?Signature=SECRET-OF-CDN"
        headers = {"Location": location, "X-Linked-ETag": f'"{entry["lfs"]["oid"]}"'}
        return self.send_reply(b"", "redirect", headers, 302)

    def _send_tree(self, prefix, query):
        is_recursive = query.get("recursive", "").lower() == "true"
        status, names = self.list_names(prefix, "" if is_recursive else "/")
        if not names:
            return self.send_reply(None, "list")
        parents = {
            name[: slash.end()]
            for name in names
            for slash in re.finditer("/", name)
            if slash.start() >= len(prefix)
        }
        names, token = self.select_page(sorted({*names, *parents}), query.get("cursor"))
        next_url = f"{self.server.url}{urlsplit(self.path).path}?recursive={is_recursive}"
        headers = {"Link": f'<{next_url}&cursor={token}>; rel="next"'} if token else {}
        body = json.dumps(list(map(self._describe_entry, names))).encode()
        return self.send_reply(body, "list", headers, status)

    def _describe_entry(self, name):
        if name.endswith("/"):
            return {"type": "directory", "path": name[:-1], "oid": "d" * 40}
        data = self.server.files[name]
        hashes = compute_hashes(data)
        entry = {"type": "file", "path": name, "size": len(data), "oid": hashes["etag"]}
        if len(data) >= 1000:
            entry["lfs"] = {"oid": hashes["sha"], "size": len(data), "pointerSize": 130}
        return entry

    def send_failure(self, status):
        self.send_body(status, b"", {"X-Error-Code": "EntryNotFound"} if status == 404 else {})


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """Ignores errors, because clients disconnect from responses that they reject."""


@contextmanager
def serve_files(handler, files, certificates=None):
    """Yields a loopback server on which `handler` serves `files`, a mapping of names to bytes.

    It uses TLS if `certificates` is a directory with worker.pem and worker.key.
    """
    server = _Server(("127.0.0.1", 0), handler)
    server.files, server.faults, server.sent, server.counts = dict(files), iter(()), [], Counter()
    server.ranges, server.tags, server.metadata = True, True, {}
    server.requests, server.failing_prefixes, server.failure_headers = [], {}, {}
    server.page_size, server.latency_seconds, server.token = 3, 0, None
    server.url = f"http://127.0.0.1:{server.server_port}"
    if certificates:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificates / "worker.pem", certificates / "worker.key")
        server.socket = context.wrap_socket(server.socket, True, do_handshake_on_connect=False)
        server.url = f"https://localhost:{server.server_port}"
    with run_server(server):
        yield server


HANDLERS = {"http": HttpHandler, "s3": S3Bucket, "gcs": GcsBucket, "hf": Hub}


@contextmanager
def serve_store(kind, files=(), handler=None):
    """Yields a server, with this process's client configured for it and for no other host.

    `server.root` is the URL of its files. `server.write_token` rewrites the client's credentials.
    """
    with ExitStack() as stack:
        server = stack.enter_context(serve_files(handler or HANDLERS[kind], files))
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        roots = {"s3": "s3://data", "gcs": "gs://data", "hf": "hf://datasets/org/data"}
        server.root = roots.get(kind, server.url)
        stack.enter_context(mock.patch.dict(os.environ, _get_environment(server.url, directory)))
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE", "HF_TOKEN"):
            os.environ.pop(name, None)
        stack.enter_context(mock.patch.dict(fsspec.config.conf, {"gs": {"token": "anon"}}, True))
        stack.enter_context(mock.patch.object(fsspec.config, "conf_dir", directory))
        stack.enter_context(mock.patch.dict(object_store._clients, clear=True))
        stack.enter_context(mock.patch.dict(object_store._headers, clear=True))
        stack.enter_context(mock.patch.object(store_clients, "_loaded_settings", {}))
        stack.enter_context(mock.patch.object(socket, "getaddrinfo", _resolve_loopback_only))
        if kind == "hf":
            from huggingface_hub import constants

            # The library reads its environment only on import.
            overrides = {"ENDPOINT": server.url, "HF_TOKEN_PATH": f"{directory}/token"}
            overrides |= {"HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_OFFLINE": False}
            overrides["HF_HUB_ETAG_TIMEOUT"] = constants.DEFAULT_ETAG_TIMEOUT
            template = "/{repo_id}/resolve/{revision}/{filename}"
            overrides["HUGGINGFACE_CO_URL_TEMPLATE"] = server.url + template
            stack.enter_context(mock.patch.multiple(constants, **overrides))
            fsspec.config.conf["hf"] = {"endpoint": server.url}
            os.environ.update(HF_ENDPOINT=server.url, HF_HOME=directory)  # For workers.
            os.environ.pop("HF_HUB_ETAG_TIMEOUT", None)
        server.write_token = lambda token: _write_token(kind, directory, token)
        if kind == "s3":
            server.write_token("FIRST")
        yield server


def _resolve_loopback_only(host, *arguments, resolve=socket.getaddrinfo, **options):
    """Fails a test whose client ignores its endpoint, before a request leaves the machine."""
    assert host in ("127.0.0.1", "localhost"), f"a store's client tried to reach {host}"
    return resolve(host, *arguments, **options)


def _get_environment(url, directory):
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_SHARED_CREDENTIALS_FILE": f"{directory}/credentials",
        "AWS_CONFIG_FILE": f"{directory}/config",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_MAX_ATTEMPTS": "1",
        # With these, gcsfs calls no other host: not for a token, nor to learn where it runs.
        "STORAGE_EMULATOR_HOST": url,
        "FSSPEC_GS_TOKEN": "anon",
        "GCSFS_NO_TELEMETRY": "1",
        "FETCH_RAW_TOKEN_EXPIRY": "false",
        "NO_GCE_CHECK": "true",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "FSSPEC_CONFIG_DIR": directory,
    }


def _write_token(kind, directory, token):
    aws_keys = f"aws_access_key_id={token}\naws_secret_access_key=SECRET-KEY\n"
    name, content = {
        "s3": ("credentials", f"[default]\n{aws_keys}aws_session_token=SECRET-SESSION\n"),
        "hf": ("token", token),
        "http": ("conf.json", json.dumps({"https": {"headers": {"Authorization": token}}})),
        "gcs": ("conf.json", json.dumps({"gs": {"token": token}})),
    }[kind]
    if kind == "gcs":
        os.environ.pop("FSSPEC_GS_TOKEN", None)  # It would override the file.
    with open(f"{directory}/{name}", "w") as stream:
        stream.write(content)


class FaultInjectingMiddleware:
    """WSGI middleware for an S3 `app`: lists three keys a page, throttles and truncates."""

    def __init__(self, app):
        self._app, self._attempt_counts, self.is_enabled = app, {}, False
        self.counts = {"pages": 0, "throttled": 0, "cut": 0}

    def __call__(self, environ, start_response):
        request = tuple(
            map(environ.get, ("REQUEST_METHOD", "PATH_INFO", "QUERY_STRING", "HTTP_RANGE"))
        )
        attempt_count = self._attempt_counts[request] = (
            self._attempt_counts.get(request, 0) + self.is_enabled
        )
        if self.is_enabled and attempt_count == 1:
            self.counts["throttled"] += 1
            start_response("503 Slow Down", [("Content-Type", "application/xml")])
            return [b"<Error><Code>SlowDown</Code><Message>Reduce your rate</Message></Error>"]
        if "list-type" in environ["QUERY_STRING"] and "max-keys" not in environ["QUERY_STRING"]:
            self.counts["pages"] += "continuation-token" in environ["QUERY_STRING"]
            environ["QUERY_STRING"] += "&max-keys=3"
        body = b"".join(self._app(environ, start_response))
        if self.is_enabled and attempt_count == 2 and "HTTP_RANGE" in environ:
            self.counts["cut"] += 1
            return [body[: len(body) // 2]]
        return [body]
