"""Tells data files from what is published beside them: documentation, checksums and indexes."""

import logging
import os
import re

from feedline.protocol.errors import PipelineError
from feedline.storage import object_store
from feedline.storage.listing import Expansion, Match

# A pointer file has a version line, a SHA-256 and a size, which take about 130 bytes.
LFS_POINTER_SIZES = range(126, 200)
_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\n(oid|ext-)")
_SIDECAR = re.compile(
    r"""
    ((?i:readme)|LICEN[CS]E|COPYING|NOTICE|CHANGELOG|CITATION)(\.(?i:md|rst|txt|html|cff))?
    | (?i:(md5|sha\d+)sums?|checksums?)(\.(txt|tsv|json))?
    | .*\.(md5|sha1|sha256|sha512|md5sum|sha256sum|crc|crc32|crc32c)
    | .*\.(idx|index|tfindex|idx\.npy|idx\.info|gzi|tbi|metadata)
    | _SUCCESS | _(common_)?metadata | _(started|committed)_\d+
    | dataset_(infos?|dict)\.json | Thumbs\.db | desktop\.ini
    """,
    re.VERBOSE | re.DOTALL,
)
# Tools write these beside their shards, but a file of JSON lines could have such a name too.
_GENERIC_SIDECAR = re.compile(r"_?(meta|metadata|manifest|index|state|features|schema|stats)\.json")
_MARKUP_EXTENSIONS = (".md", ".rst", ".html")

log = logging.getLogger(__name__)


def remove_sidecars(expansion: Expansion, pattern: str, named_paths: set[str]) -> list[Match]:
    """Returns the data files among those that a directory or a glob matched.

    Args:
        expansion: The files of `pattern`.
        pattern: The directory or glob, for messages.
        named_paths: Files that another pattern of the source asks for by name, which are data.

    Raises:
        PipelineError: Only sidecars match, or a file could be either data or a sidecar.
    """
    if is_explicit(expansion):
        return expansion.matches
    # An empty file has no records either way. It stays, as it is part of saved fingerprints.
    sidecars = {
        match.path
        for match in expansion.matches
        if _is_sidecar_name(match.path.rpartition("/")[2])
        and match.path not in named_paths
        and (match.stat.size if match.stat else os.path.getsize(match.path))
    }
    if not sidecars:
        return expansion.matches
    data_paths = [match.path for match in expansion.matches if match.path not in sidecars]
    extensions = {
        os.path.splitext(path)[1] for path in data_paths or [expansion.name_pattern or ""]
    }
    if len(extensions) == 1 and (extension := min(extensions)) in _MARKUP_EXTENSIONS:
        # In a corpus of documents, a README is one more document.
        sidecars = {path for path in sidecars if not path.endswith(extension)}
    for path in sorted(sidecars):
        if ".json" in extensions and _GENERIC_SIDECAR.fullmatch(path.rpartition("/")[2]):
            raise PipelineError(
                f"{object_store.redact_url(pattern)!r} matches {object_store.redact_url(path)}, "
                "whose name is that of a metadata file, although the data files end in .json "
                "too. To read it as data, add its path to the list of paths. Otherwise use a "
                "glob that does not match it."
            )
    data_matches = [match for match in expansion.matches if match.path not in sidecars]
    names = ", ".join(path.rpartition("/")[2] for path in sorted(sidecars)[:5])
    if not data_matches:
        raise PipelineError(
            f"{object_store.redact_url(pattern)!r} matches no data file, only documentation, "
            f"checksum or index files ({names}). To read such a file, give its path."
        )
    if sidecars:
        log.info(
            "Skipped %d sidecar files of %s: %s",
            len(sidecars),
            object_store.redact_url(pattern),
            names,
        )
    return data_matches


def is_explicit(expansion: Expansion) -> bool:
    """Whether the pattern is a file's path, or a glob that spells out a sidecar, like "*.idx"."""
    name_pattern = expansion.name_pattern
    return name_pattern is None or _is_sidecar_name(name_pattern.replace("*", ""))


def refuse_lfs_pointer(path: str, head: bytes) -> None:
    """Raises PipelineError if `head`, the first bytes of the file `path`, is a Git LFS pointer."""
    if _LFS_POINTER.match(head):
        raise PipelineError(
            f"{object_store.redact_url(path)} is a Git LFS pointer, not the file that it stands "
            "for. Run `git lfs pull` in the repository that it came from."
        )


def _is_sidecar_name(name: str) -> bool:
    return bool(_SIDECAR.fullmatch(name) or _GENERIC_SIDECAR.fullmatch(name))
