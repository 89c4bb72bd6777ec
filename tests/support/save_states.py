"""Saves the states and caches that tests/integration/test_checkpoints.py opens.

Run `python tests/support/save_states.py` after adding a stream or changing the state's format. It
adds what is missing from the current format's file and from the archives, and rewrites nothing.
"""

import hashlib
import json
import tempfile
import zipfile
from pathlib import Path

from feedline.client import Loader, state
from harness import SUPPORT_DIRECTORY, Worker, list_rows, take
from saved_caches import CACHE_ARCHIVE, CACHED_PIPELINES, read_through_cache
from saved_data import STATE_DIRECTORY, append_to_archive, update_data_archive, write_data
from saved_streams import STREAMS


def digest_rows(rows):
    text = json.dumps(rows, sort_keys=True, default=bytes.hex)
    return f"{len(rows)} rows, {hashlib.sha256(text.encode()).hexdigest()[:16]}"


def start_worker():
    return Worker(SUPPORT_DIRECTORY / "saved_streams.py")


def open_loader(name, data_directory, worker):
    return Loader(
        "build_stream",
        args={"name": name, "directory": data_directory},
        workers=worker.address,
        batch_size=STREAMS[name].batch_size,
    )


def digest_following_rows(name, loader):
    return digest_rows(list_rows(take(loader, STREAMS[name].following_steps)))


def save_states(data_directory):
    path = STATE_DIRECTORY / f"format-{state.FORMAT}.json"
    entries = json.loads(path.read_text()) if path.exists() else {}
    with start_worker() as worker:
        for name in [name for name in STREAMS if name not in entries]:
            with open_loader(name, data_directory, worker) as loader:
                loader.skip(STREAMS[name].saved_step)
                entries[name] = {"state": loader.get_state()}
                entries[name]["rows"] = digest_following_rows(name, loader)
    lines = (
        f"{json.dumps(name)}:{json.dumps(entry, separators=',:')}"
        for name, entry in entries.items()
    )
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def save_caches(data_directory):
    with zipfile.ZipFile(CACHE_ARCHIVE, "a") as archive:
        missing = [name for name in CACHED_PIPELINES if f"{name}.rows" not in archive.namelist()]
    for name in missing:
        with tempfile.TemporaryDirectory() as directory:
            rows = read_through_cache(name, data_directory, directory)
            paths = sorted(path for path in Path(directory).rglob("*") if path.is_file())
            files = [(f"{name}/{path.relative_to(directory)}", path.read_bytes()) for path in paths]
        append_to_archive(CACHE_ARCHIVE, [(f"{name}.rows", digest_rows(rows)), *files])


if __name__ == "__main__":
    update_data_archive()
    with tempfile.TemporaryDirectory() as directory:
        write_data(Path(directory))
        save_caches(directory)
        save_states(directory)
