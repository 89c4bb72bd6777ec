"""Which files a source reads, and what happens when they change."""

import os
import shutil

import pytest

from feedline import pipeline as fp
from feedline.pipeline.pipeline import open_program
from feedline.planner.fingerprint import compute_identity
from feedline.protocol.errors import WorkerError
from source_helpers import get_error_message, write_file

NAMES = ["a-08", "a-09", "a-10", "b[1]", "deep/c"]


@pytest.fixture
def directory(tmp_path):
    for name in [*NAMES, "_SUCCESS", ".a-08.crc", "_temporary/0/a", ".git/HEAD"]:
        write_file(tmp_path / "data" / name, name)
    return tmp_path / "data"


def read_lines(paths):
    return [row["text"] for row in fp.read_text(paths)]


def get_version(pipeline):
    return compute_identity(open_program(pipeline)).version


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ([""], NAMES),
        (["a-*"], NAMES[:3]),
        (["**/c"], ["deep/c"]),
        (["a-{08..10}"], NAMES[:3]),
        (["{deep/*,a-{09..08}}"], ["deep/c", "a-09", "a-08"]),
        (["b[1]"], ["b[1]"]),
        (["a-10", "a-*"], ["a-10", "a-08", "a-09"]),
    ],
)
def test_patterns_match_files_in_order(directory, patterns, expected):
    assert read_lines([directory / pattern for pattern in patterns]) == expected
    assert read_lines([f"file://{directory}/{pattern}" for pattern in patterns]) == expected


@pytest.mark.parametrize(("pattern", "expected_name"), [("z-*", "z-*"), ("a-{08..11}", "a-11")])
def test_a_pattern_without_matches_is_named(directory, pattern, expected_name):
    message = get_error_message(fp.read_text([directory / "a-08", directory / pattern]))
    assert f"No file matches '{directory / expected_name}'" in message


def test_pipes_and_endless_ranges_are_refused(directory):
    assert "more than the limit" in get_error_message(
        fp.read_text(directory / "{0..99999}-{0..99999}")
    )
    os.mkfifo(directory / "pipe")
    assert "pipe is a pipe or a device" in get_error_message(fp.read_text(directory))


def test_a_data_set_can_be_moved_but_not_changed(directory, tmp_path):
    moved = shutil.copytree(directory, tmp_path / "moved", copy_function=shutil.copy)
    assert get_version(fp.read_text(moved)) == get_version(fp.read_text(directory))
    write_file(moved / "a-09", "a-99")
    assert get_version(fp.read_text(moved)) != get_version(fp.read_text(directory))


def test_arguments_that_shape_rows_are_in_the_version(tmp_path):
    path = write_file(tmp_path / "a", "x,y\n1,2\n")
    options = [{}, {"types": {"x": str}}, {"columns": ["x"]}, {"names": ["a", "b"]}]
    assert len({get_version(fp.read_csv(path, **arguments)) for arguments in options}) == len(
        options
    )


def test_a_new_shard_is_not_read_midway_and_a_pinned_list_ignores_it(directory):
    pinned, globbed = fp.read_text(directory / "a-{08..10}"), fp.read_text(directory / "a-*")
    before, stream = get_version(pinned), iter(globbed.repeat(2))
    assert get_version(globbed) == before
    write_file(directory / "a-07", "new")
    assert [row["text"] for row in stream] == NAMES[:3] * 2
    assert get_version(pinned) == before != get_version(globbed)


def test_a_changed_or_deleted_shard_is_never_skipped(directory):
    source = fp.read_text(directory, on_error="skip")
    stream = iter(source)
    os.utime(write_file(directory / "a-09", "a-99"), (1, 1))
    with pytest.raises(fp.PipelineError, match="a-09 was changed after"):
        list(stream)
    stream = iter(source)
    os.remove(directory / "a-10")
    with pytest.raises(WorkerError, match=r"No such file.*a-10"):
        list(stream)


def test_links_are_followed_once_and_a_broken_one_is_an_error(directory):
    (directory / "deep" / "loop").symlink_to(directory)
    assert read_lines(directory) == NAMES and read_lines(directory / "**/c") == ["deep/c"]
    (directory / "volume").symlink_to(directory / "not-mounted")
    for pattern in ("", "*/c", "**/c"):
        assert "Broken symbolic link" in get_error_message(fp.read_text(directory / pattern))
    assert read_lines(f"file://localhost{directory}/a-*") == NAMES[:3]


def test_an_empty_sidecar_stays_in_the_fingerprint(tmp_path):
    paths = [write_file(tmp_path / "_SUCCESS", ""), write_file(tmp_path / "part", "a")]
    assert get_version(fp.read_text(tmp_path / "*")) == get_version(fp.read_text(paths))
