"""Real prose, split into documents with the size distribution of web pages."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

DEBIAN_PACKAGES = ("linux-doc-6.1", "python3.11-doc", "perl-doc", "git-doc")
SUFFIXES = (".txt", ".rst", ".md", ".pod")

# Sizes are log-normal, as on the web: a mean of 3.3 KB before rounding up to a paragraph's end.
MEDIAN_CHARACTERS = 2000
SIGMA = 1.0


def fetch_debian_docs(directory: Path, packages: tuple[str, ...] = DEBIAN_PACKAGES) -> Path:
    """Unpacks the Debian `packages` into `directory` unless it exists, and returns it.

    Raises:
        SystemExit: If the download fails.
    """
    if directory.exists():
        return directory
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.parent) as staging:
        try:
            subprocess.run(["apt-get", "download", *packages], cwd=staging, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise SystemExit(
                f"Could not download {', '.join(packages)}: {error}\n"
                "On Debian 12, run `apt-get update`. Elsewhere, put such files there yourself: "
                f"{directory}"
            ) from error
        for package in sorted(Path(staging).glob("*.deb")):
            subprocess.run(["dpkg", "-x", package, "unpacked"], cwd=staging, check=True)
        Path(staging, "unpacked").rename(directory)
    return directory


def ensure_directory(directory: Path, write: Callable[[Path], None]) -> Path:
    """Returns `directory`. If it is missing, creates it atomically, with the files of `write`."""
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent) as staging:
            Path(staging, "output").mkdir()
            write(Path(staging, "output"))
            Path(staging, "output").rename(directory)
    return directory


def list_text_files(directory: Path) -> list[Path]:
    """Returns the sorted text files under `directory`, without the kernel's translations.

    Those are mostly Chinese.

    Raises:
        SystemExit: If there is no text file.
    """
    files = sorted(
        path
        for path in directory.rglob("*")
        if path.suffix in SUFFIXES
        and path.is_file()
        and "translations" not in path.relative_to(directory).parts
    )
    if not files:
        raise SystemExit(f"{directory} holds no file that ends in {', '.join(SUFFIXES)}.")
    return files


def read_documents(files: list[Path]) -> list[str]:
    """Returns the text of `files`, split deterministically at paragraph ends."""
    rng = np.random.default_rng(0)
    texts = (path.read_text(encoding="utf-8", errors="ignore") for path in files)
    return [document for text in texts for document in _split_text(text, rng) if document]


def _split_text(text: str, rng: np.random.Generator) -> Iterator[str]:
    start = 0
    while start < len(text):
        size = 1 + int(MEDIAN_CHARACTERS * rng.lognormal(sigma=SIGMA))
        end = text.find("\n\n", start + size, start + size + MEDIAN_CHARACTERS)
        if end < 0:
            end = start + size
        yield text[start:end].strip()
        start = end
