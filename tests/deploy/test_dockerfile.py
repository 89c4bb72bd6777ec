"""Executes the Dockerfile without a container engine, under a temporary root directory."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from external_tools import DEPLOY, ROOT
from feedline.client import Loader
from harness import SUPPORT_DIRECTORY, to_comparable

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """The bin directory of the image's virtual environment."""
    root = tmp_path_factory.mktemp("image")
    build_context = (DEPLOY / "Dockerfile.dockerignore").read_text().split()
    stage = (DEPLOY / "Dockerfile").read_text().split("\nFROM ")[1]
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in ("PYTHONPATH", "VIRTUAL_ENV")
    }
    env["PATH"] = f"{Path(sys.executable).parent}:{os.defpath}"
    for instruction, _, arguments in (
        line.partition(" ") for line in stage.splitlines()[1:] if line
    ):
        if instruction == "ARG":
            env.update(assignment.split("=") for assignment in shlex.split(arguments))
        elif instruction == "WORKDIR":
            (working_directory := root / arguments.lstrip("/")).mkdir()
        elif instruction == "COPY":
            *sources, target = arguments.split()
            (working_directory / target).mkdir(exist_ok=True)
            for source in sources:
                assert f"!{source}" in build_context
                if (ROOT / source).is_dir():
                    shutil.copytree(ROOT / source, working_directory / target, dirs_exist_ok=True)
                else:
                    shutil.copy(ROOT / source, working_directory / target)
        else:
            assert instruction == "RUN"
            subprocess.run(
                arguments.replace(" /", f" {root}/"),
                shell=True,
                cwd=working_directory,
                env=env,
                check=True,
            )
    shutil.rmtree(working_directory)
    yield root / "opt" / "feedline" / "bin"
    shutil.rmtree(root)


def start_worker(*command):
    flags = ["serve", SUPPORT_DIRECTORY / "pipelines.py", "--port=0"]
    return subprocess.Popen([*command, *flags], env={}, stdout=subprocess.PIPE, text=True)


def read_batches(workers, name, **args):
    with Loader(name, args=args, workers=workers, batch_size=16) as loader:
        return list(map(to_comparable, loader))


def test_image_has_no_jax_and_serves_same_stream(image, corpus, workers):
    script = "import importlib.util as u; print(u.find_spec('jax'), u.find_spec('jaxlib'))"
    assert subprocess.check_output([image / "python", "-c", script], env={}) == b"None None\n"
    with start_worker(image / "feedline") as worker:
        try:
            address = worker.stdout.readline().split(" on ")[1].split()[0]
            expected = read_batches(workers, "text", directory=corpus)
            assert read_batches(address, "text", directory=corpus) == expected
        finally:
            worker.terminate()


def test_worker_respects_cpu_quota_and_container_shared_memory_limit(image):
    # The mounts are visible only to this worker.
    unshare_command = ["unshare", "--mount", "--map-root-user", "sh", "-ec"]
    mounts = "mount -t tmpfs -o size=64m shm /dev/shm; mount -t tmpfs limits /sys/fs/cgroup"
    if not shutil.which("unshare") or subprocess.call(
        [*unshare_command, mounts], stderr=subprocess.DEVNULL
    ):
        pytest.skip("This machine does not allow a private mount namespace.")
    script = f'{mounts}; echo 100000 100000 >/sys/fs/cgroup/cpu.max; exec "$@"'
    with start_worker(*unshare_command, script, "sh", image / "feedline") as worker:
        try:
            line = worker.stdout.readline()
            assert "with 1 processes" in line
            address = line.split(" on ")[1].split()[0]
            # Each block is larger than /dev/shm.
            batches = read_batches(address, "large", count=160, row_bytes=1 << 20, block_size=80)
            assert len(batches) == 10
        finally:
            worker.terminate()
