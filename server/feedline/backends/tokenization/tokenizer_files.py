"""Finds a tokenizer's files: on disk, at a URL, or on the Hugging Face hub."""

import os
import posixpath
import re
from collections.abc import Callable
from functools import cache, partial
from http import HTTPStatus
from pathlib import Path

from feedline.protocol.errors import PipelineError
from feedline.storage import files, object_store

# Returns the content of the file with that name, or None if there is none.
ReadFile = Callable[[str], bytes | None]

# "gpt2", "org/model" or "org/model/path". "dir/x.json" and "dir/x.model" are paths.
_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?+)(?<!\.json)(?<!\.model)(/(?P<path>.+))?")
_DEFAULT_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model")


def find_tokenizer(name: str) -> tuple[str, bytes, ReadFile]:
    """Returns the name and content of the tokenizer's file, and a reader for its directory.

    Args:
        name: A path, URL or hub name, of a tokenizer's file or of a directory that holds one.

    Raises:
        PipelineError: There is no such file, or the hub request fails.
    """
    (path,) = files.validate_patterns(name)
    read: ReadFile
    if not os.path.exists(os.path.expanduser(path)) and (hub := _HUB_NAME.fullmatch(name)):
        path, read = hub["path"] or "", partial(_download_file, name, hub["repo"])
    else:
        path, query = object_store.split_url(path)
        read = partial(_read_file, query)
    candidates = [posixpath.join(path, file_name) for file_name in _DEFAULT_FILES]
    if posixpath.splitext(path)[1]:
        candidates.insert(0, path)
    elif posixpath.basename(path):
        candidates.append(path)
    for candidate in candidates:
        if (content := read(candidate)) is not None:
            directory, file_name = posixpath.split(candidate)
            return file_name, content, cache(partial(_read_sibling, read, directory))
    raise PipelineError(
        f"Tokenizer {object_store.redact_url(name)!r} was not found from {os.getcwd()}. Give the "
        "path or URL of a SentencePiece model or a tokenizer.json, or a hub name such as "
        "'openai-community/gpt2'."
    )


def _read_sibling(read: ReadFile, directory: str, file_name: str) -> bytes | None:
    return read(posixpath.join(directory, file_name))


def _read_file(query: str, path: str) -> bytes | None:
    path += query
    if not files.exists(path):
        return None
    (file,) = files.find_files((path,))
    with file.open((0, file.size)) as stream:
        return stream.read()


def _download_file(name: str, repo: str, path: str) -> bytes | None:
    import huggingface_hub
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    try:
        return Path(huggingface_hub.hf_hub_download(repo, path)).read_bytes()
    except RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        if isinstance(error, LocalEntryNotFoundError) and _is_absent(repo, path, error):
            return None
        raise PipelineError(
            f"Tokenizer {name!r} is not a path from {os.getcwd()}, and downloading {path} of "
            f"{repo!r} from the Hugging Face hub failed: {error}"
        ) from error


def _is_absent(repo: str, path: str, error: Exception) -> bool:
    """Returns whether a file that is not in the hub's cache is also not in the repository.

    A file that exists but was never downloaded may name other special tokens.
    """
    import huggingface_hub
    from huggingface_hub.errors import CachedRepoTreeNotFoundError, HfHubHTTPError

    # A mirror answers 404 without the hub's headers, and then the cache records nothing.
    if isinstance(error.__cause__, HfHubHTTPError):
        return error.__cause__.response.status_code == HTTPStatus.NOT_FOUND
    if huggingface_hub.try_to_load_from_cache(repo, path) is huggingface_hub._CACHED_NO_EXIST:
        return True
    try:
        return all(file.path != path for file in huggingface_hub.get_cached_repo_tree(repo))
    except CachedRepoTreeNotFoundError:
        # Few repositories need this file, so caches that were filled through a mirror lack it.
        is_legacy_file = posixpath.basename(path) == "special_tokens_map.json"
        return is_legacy_file and huggingface_hub.is_offline_mode()
