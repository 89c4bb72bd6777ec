"""One request to each kind of store, on top of its fsspec client. remote.py adds the retries.

fsspec's own `glob`, `find` and `info` are avoided where they omit a directory that cannot be
listed, answer from a cache, or send more requests than one.
"""

import re
import threading
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

import fsspec
from fsspec import asyn

from feedline.common import optional_imports
from feedline.protocol.errors import PipelineError

MAX_CONCURRENT_REQUESTS = 32
_IDLE_TIMEOUT_SECONDS = 30
_WEB_URL = re.compile(r"(https?://[^/?#]*)([^#]*)")

# An object's metadata, with the keys that fsspec's `info` uses.
Metadata = dict[str, Any]


class ListingPage(NamedTuple):
    # By name relative to the listed directory. A subdirectory has None for metadata.
    entries: list[tuple[str, Metadata | None]]
    next_token: str | None = None


class RangeResponse(NamedTuple):
    data: bytes
    version: str  # Of the object that the bytes came from. Empty if the response does not say.


class StoreClient:
    """Any fsspec file system. The subclasses are the stores that Feedline is tested with."""

    extra: str | None = None  # The extra that installs its library.
    lists_recursively = False

    def __init__(self, origin: str) -> None:
        """`origin` is a URL's scheme and authority, from which fsspec takes the host and user."""
        # A cached client would keep old credentials, and a cached listing would hide a change.
        self.filesystem: Any = fsspec.core.url_to_fs(
            f"{origin}/", skip_instance_cache=True, use_listings_cache=False, **self._get_options()
        )[0]
        # These have one connection, on which concurrent requests would interleave.
        is_serial = origin.startswith(("ftp://", "sftp://", "ssh://"))
        self._lock: AbstractContextManager[Any] = threading.Lock() if is_serial else nullcontext()

    def _get_options(self) -> dict[str, Any]:
        """Returns the arguments that override the user's fsspec settings."""
        return {}

    def get_metadata(self, url: str) -> Metadata:
        """Returns the current metadata of `url`, or raises FileNotFoundError."""
        with self._lock:
            return self.filesystem.info(self.filesystem._strip_protocol(url))

    def list_page(
        self, directory: str, prefix: str, recursive: bool, token: str | None
    ) -> ListingPage:
        """Lists a URL that ends in a slash. Names that lack `prefix` may be omitted."""
        path = self.filesystem._strip_protocol(directory)
        with self._lock:
            listing = self.filesystem.ls(path, detail=True)
        return ListingPage(
            [
                (name.rpartition("/")[2], None if entry["type"] == "directory" else entry)
                for entry in listing
                if (name := entry["name"].strip("/")) != path.strip("/")
            ]
        )

    def read_range(self, url: str, start: int, stop: int, version: str) -> RangeResponse:
        """Reads bytes `start` to `stop`, of `version` if the store can select one."""
        # The inherited cat_file opens a buffered file, which reads megabytes ahead by default.
        is_buffered = type(self.filesystem).cat_file is fsspec.AbstractFileSystem.cat_file
        options = {"block_size": 4096, "cache_type": "none"} if is_buffered else {}
        path = self.filesystem._strip_protocol(url)
        with self._lock:
            return RangeResponse(self.filesystem.cat_file(path, start, stop, **options), "")


class _S3Client(StoreClient):
    extra = "s3"
    lists_recursively = True

    def _get_options(self) -> dict[str, Any]:
        configured = _get_user_settings("s3").get("config_kwargs", {})
        return {"config_kwargs": {"max_pool_connections": MAX_CONCURRENT_REQUESTS, **configured}}

    def _get_address(self, url: str) -> dict[str, str]:
        bucket, key, _ = self.filesystem.split_path(url)
        return {"Bucket": bucket, "Key": key, **self.filesystem.req_kw}

    def get_metadata(self, url: str) -> Metadata:
        if not (address := self._get_address(url))["Key"]:
            return {"type": "directory"}
        response = self.filesystem.call_s3("head_object", **address)
        return {**response, "type": "file", "size": response["ContentLength"]}

    def list_page(
        self, directory: str, prefix: str, recursive: bool, token: str | None
    ) -> ListingPage:
        arguments = self._get_address(directory)
        root = arguments.pop("Key")
        arguments |= {"Prefix": root + prefix, "Delimiter": "" if recursive else "/"}
        if token:
            arguments["ContinuationToken"] = token
        page = self.filesystem.call_s3("list_objects_v2", **arguments)
        entries: list[tuple[str, Metadata | None]] = [
            (item["Key"][len(root) :], {**item, "size": item["Size"]})
            for item in page.get("Contents", ())
        ]
        entries += [
            (item["Prefix"][len(root) : -1], None) for item in page.get("CommonPrefixes", ())
        ]
        return ListingPage(entries, page["NextContinuationToken"] if page["IsTruncated"] else None)

    def read_range(self, url: str, start: int, stop: int, version: str) -> RangeResponse:
        async def get_object() -> RangeResponse:
            response = await self.filesystem._call_s3(
                "get_object", Range=f"bytes={start}-{stop - 1}", **self._get_address(url)
            )
            try:
                return RangeResponse(await response["Body"].read(), response.get("ETag", ""))
            finally:
                response["Body"].close()

        return asyn.sync(self.filesystem.loop, get_object)


class _GcsClient(StoreClient):
    extra = "gcs"
    lists_recursively = True

    def _get_options(self) -> dict[str, Any]:
        return {"version_aware": True}  # So that "#" in a path selects a generation.

    def get_metadata(self, url: str) -> Metadata:
        bucket, _, key = url.partition("://")[2].partition("/")
        if not key:
            return {"type": "directory"}
        item = self.filesystem.call("GET", "b/{}/o/{}", bucket, key, json_out=True)
        return self._convert_item(item)

    def list_page(
        self, directory: str, prefix: str, recursive: bool, token: str | None
    ) -> ListingPage:
        bucket, _, root = directory.partition("://")[2].partition("/")
        query = {"prefix": root + prefix, "delimiter": "" if recursive else "/", "pageToken": token}
        page = self.filesystem.call("GET", "b/{}/o", bucket, json_out=True, **query)
        entries: list[tuple[str, Metadata | None]] = [
            (item["name"][len(root) :], self._convert_item(item)) for item in page.get("items", ())
        ]
        entries += [(name[len(root) : -1], None) for name in page.get("prefixes", ())]
        return ListingPage(entries, page.get("nextPageToken"))

    def read_range(self, url: str, start: int, stop: int, version: str) -> RangeResponse:
        read = partial(self.filesystem.cat_file, start=start, end=stop)
        if version.isdigit():
            # A later generation may have the same content, which the caller's check then accepts.
            with suppress(FileNotFoundError):
                return RangeResponse(read(f"{url}#{version}"), version)
        return RangeResponse(read(url), "")

    @staticmethod
    def _convert_item(item: dict[str, Any]) -> Metadata:
        return {
            **item,
            "type": "file",
            "size": int(item["size"]),
            "content_version": item.get("generation"),
        }


class _HttpClient(StoreClient):
    extra = "http"

    def __init__(self, origin: str) -> None:
        super().__init__(origin)
        self.filesystem.retries = 0  # They would multiply with ours.

    def _get_options(self) -> dict[str, Any]:
        import aiohttp

        settings = _get_user_settings("https")
        seconds = _IDLE_TIMEOUT_SECONDS
        return {
            # A signature covers a URL's exact bytes, so neither it nor a redirect is normalized.
            "encoded": True,
            "client_kwargs": {
                "timeout": aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds),
                **settings.get("client_kwargs", {}),
                "requote_redirect_url": False,
                "auto_decompress": False,
            },
            # Ranges must count the file's own bytes, not those of a compressed transfer.
            "headers": {**settings.get("headers", {}), "Accept-Encoding": "identity"},
        }

    def get_metadata(self, url: str) -> Metadata:
        try:
            metadata = self.filesystem.info(_encode_url(url))
        except FileNotFoundError as error:
            # fsspec reports every failure as a missing file.
            if error.__cause__ and getattr(error.__cause__, "status", None) != 404:
                raise error.__cause__ from None
            raise
        final_path = metadata.get("url", url).partition("?")[0]
        if metadata.get("mimetype") == "text/html" and final_path.endswith("/"):
            return {"type": "directory"}  # The server's index page.
        return metadata

    def read_range(self, url: str, start: int, stop: int, version: str) -> RangeResponse:
        headers: dict[str, str] = {}

        async def inspect_response(response: Any) -> None:
            """Runs before fsspec reads the body, which might be a whole file."""
            headers["ETag"] = response.headers.get("ETag", "")
            if response.status == 200 and (start or (response.content_length or 0) > stop):
                response.close()
                raise make_range_error(url)

        data = self.filesystem.cat_file(
            _encode_url(url), start=start, end=stop, raise_for_status=inspect_response
        )
        return RangeResponse(data, headers["ETag"])


class _HubClient(StoreClient):
    """The Hugging Face hub. Its hashes are versions, not tags: fingerprints sample the content."""

    lists_recursively = True

    def _resolve_path(self, url: str) -> Any:
        try:
            return self.filesystem.resolve_path(url.rstrip("/"))
        except FileNotFoundError as error:
            self.filesystem.invalidate_cache()  # A later token may have access.
            raise PermissionError(str(error)) from None
        except (ValueError, NotImplementedError) as error:
            raise PipelineError(
                f"{url} is not of the form hf://datasets/OWNER/NAME[@REVISION]/PATH: {error}"
            ) from None

    def get_metadata(self, url: str) -> Metadata:
        self._resolve_path(url)
        return self._add_version(self.filesystem.info(url, refresh=True, expand_info=True))

    def list_page(
        self, directory: str, prefix: str, recursive: bool, token: str | None
    ) -> ListingPage:
        root = self._resolve_path(directory).unresolve()
        if recursive:
            listing = self.filesystem.find(root, detail=True, refresh=True).values()
        else:
            listing = self.filesystem.ls(root, detail=True, refresh=True)
        return ListingPage(
            [
                (entry["name"][len(root) + 1 :], self._add_version(entry))
                if entry["type"] == "file"
                else (entry["name"][len(root) + 1 :], None)
                for entry in listing
                if entry["name"] != root
            ]
        )

    def read_range(self, url: str, start: int, stop: int, version: str) -> RangeResponse:
        import huggingface_hub.utils

        utils: Any = huggingface_hub.utils  # It exports these functions without declaring them.
        if url.startswith("hf://buckets/"):
            download_url = self.filesystem.url(url)
        else:
            path = self._resolve_path(url)
            download_url = huggingface_hub.hf_hub_url(
                path.repo_id,
                path.path_in_repo,
                repo_type=path.repo_type,
                revision=path.revision,
                endpoint=self.filesystem.endpoint,
            )
        headers = utils.build_hf_headers(token=self.filesystem.token)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        # The library's one retry waits until the hub's rate limit resets.
        response = utils.http_backoff(
            "GET",
            download_url,
            headers=headers,
            timeout=_IDLE_TIMEOUT_SECONDS,
            max_retries=1,
            base_wait_time=0,
        )
        if response.status_code == 404:
            raise FileNotFoundError(url)
        utils.hf_raise_for_status(response)
        # For a large file the hub redirects to a CDN, whose ETag is another hash.
        linked_tags = (hop.headers.get("X-Linked-ETag") for hop in response.history)
        etag = next(filter(None, linked_tags), response.headers.get("ETag", ""))
        return RangeResponse(response.content, etag.removeprefix("W/").strip('"'))

    @staticmethod
    def _add_version(entry: Metadata) -> Metadata:
        version = entry["lfs"].sha256 if entry.get("lfs") else entry.get("blob_id")
        return {**entry, "content_version": version or entry.get("xet_hash")}


_CLIENT_CLASSES: dict[str, type[StoreClient]] = {
    **dict.fromkeys(("s3", "s3a"), _S3Client),
    **dict.fromkeys(("gs", "gcs"), _GcsClient),
    **dict.fromkeys(("http", "https"), _HttpClient),
    "hf": _HubClient,
}


def get_origin(url: str) -> str:
    """Returns the part of `url` that selects a client. One client serves all of a known store."""
    scheme, _, address = url.partition("://")
    return f"{scheme}://{'' if scheme in _CLIENT_CLASSES else address.partition('/')[0]}"


def get_client_class(url: str) -> type[StoreClient]:
    return _CLIENT_CLASSES.get(url.partition("://")[0], StoreClient)


def create_client(origin: str) -> StoreClient:
    """Returns a client with the current credentials.

    Raises:
        PipelineError: The scheme is unknown, or its library is not installed.
    """
    scheme, client_class = origin.partition("://")[0], get_client_class(origin)
    _reload_settings_files()
    try:
        return client_class(origin)
    except ImportError as error:
        if client_class.extra:
            advice = optional_imports.format_install_hint(
                client_class.extra, f"Reading {scheme}://", "a library"
            )
            raise PipelineError(advice) from None
        raise PipelineError(f"Reading {scheme}:// needs a library: {error}") from None
    except ValueError as error:
        raise PipelineError(f"{scheme}:// cannot be read: {error}.") from None


def make_range_error(url: str) -> PipelineError:
    return PipelineError(
        f"The server of {url.partition('?')[0]} ignores requests for a range of bytes. Serve the "
        "files with one that honours them, or copy them to the workers."
    )


def _get_user_settings(scheme: str) -> dict[str, Any]:
    return fsspec.config.apply_config(fsspec.get_filesystem_class(scheme), {})


def _read_settings_files() -> dict[str, Any]:
    settings: dict[str, Any] = {}
    fsspec.config.set_conf_files(fsspec.config.conf_dir, settings)
    return settings


_loaded_settings = _read_settings_files()


def _reload_settings_files() -> None:
    """fsspec reads its files once, but they may hold a token that has been rotated since."""
    global _loaded_settings
    if (settings := _read_settings_files()) != _loaded_settings:
        _loaded_settings = settings
        fsspec.config.set_conf_files(fsspec.config.conf_dir, fsspec.config.conf)
        fsspec.config.set_conf_env(fsspec.config.conf)


def _encode_url(url: str) -> str:
    """Percent-encodes only what cannot be sent as it is, such as a space or a lone "%"."""
    import yarl

    origin, target = next(_WEB_URL.finditer(url)).groups()
    target = re.sub("%(?![0-9A-Fa-f]{2})", "%25", target)
    return str(yarl.URL(origin)) + quote(target, safe="!$%&'()*+,/:;=?@[]^{|}~")
