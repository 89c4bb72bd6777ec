"""Installation as a new user performs it, in clean environments outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from external_tools import TOOLS, require_tools
from harness import ROOT, SUPPORT_DIRECTORY
from run_page import iterate_code_blocks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CLEAN_ENV = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
CLEAN_ENV |= {"UV_CONSTRAINT": str(ROOT / "constraints.txt"), "UV_PYTHON_DOWNLOADS": "never"}


def run_command(*command, should_succeed=True, env=CLEAN_ENV, **options):
    result = subprocess.run(command, capture_output=True, text=True, env=env, **options)
    assert (result.returncode == 0) == should_succeed, result.stdout + result.stderr
    return result


def create_environment(directory, requirement, python=sys.executable):
    """Installs only `requirement` for `python` in `directory`, and returns the shell variables."""
    run_command("uv", "venv", "--python", python, directory)
    env = CLEAN_ENV | {
        "VIRTUAL_ENV": str(directory),
        "PATH": f"{directory / 'bin'}:{CLEAN_ENV['PATH']}",
    }
    run_command("uv", "pip", "install", requirement, env=env, cwd=directory)
    return env


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A clone of the working tree as it is now."""
    directory = tmp_path_factory.mktemp("git")
    git = ["git", f"--git-dir={directory / 'origin'}", f"--work-tree={ROOT}"]
    run_command("git", "init", "--bare", directory / "origin")
    run_command(*git, "add", "--all")
    run_command(*git, "-c", "user.name=test", "-c", "user.email=", "commit", "--message=All")
    run_command("git", "clone", directory / "origin", directory / "feedline")
    return directory / "feedline"


@pytest.fixture(scope="module")
def distributions(clone, tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    run_command("uv", "build", "--out-dir", directory, clone)  # The wheel is built from the sdist.
    (wheel,), (sdist,) = directory.glob("*.whl"), directory.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}


def test_wheel_contains_source_roots_and_sdist_contains_tracked_files(clone, distributions):
    tracked = set(run_command("git", "ls-files", cwd=clone).stdout.splitlines())
    source = {
        match[1]
        for path in tracked
        if (match := re.fullmatch("(?:proto|server|client)/(.*)", path))
    }
    with (
        zipfile.ZipFile(distributions["wheel"]) as wheel,
        tarfile.open(distributions["sdist"]) as sdist,
    ):
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == source
        assert {name.partition("/")[2] for name in sdist.getnames()} == tracked | {"PKG-INFO"}


@pytest.fixture(params=["this Python", "the newest Python"])
def python(request):
    if request.param == "this Python":
        return sys.executable
    require_tools()
    return TOOLS / "python"


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_readme_job_runs(kind, python, distributions, corpus, tmp_path):
    env = create_environment(tmp_path / "venv", distributions[kind], python)
    shutil.copytree(corpus, tmp_path / "data")
    shutil.copy(corpus / "spiece.model", tmp_path)
    shutil.copy(SUPPORT_DIRECTORY / "first_job.py", tmp_path)
    (tmp_path / "pipelines.py").write_text(
        next(iterate_code_blocks(ROOT / "README.md", "python"))[0]
    )

    serve_command = ["feedline", "serve", "pipelines.py", "--port=0", "--processes=1"]
    shell_options = {"env": env, "cwd": tmp_path}
    with subprocess.Popen(
        serve_command, stdout=subprocess.PIPE, text=True, **shell_options
    ) as worker:
        try:
            address = re.search(r" on (\S+)", worker.stdout.readline())[1]
            started, origin = run_command(
                "python", "first_job.py", address, **shell_options
            ).stdout.splitlines()
        finally:
            worker.terminate()
    assert started == "started" and Path(origin).is_relative_to(tmp_path / "venv")


def test_version_dependent_tests_pass_on_latest_python(distributions, clone, tmp_path):
    require_tools()
    env = create_environment(
        tmp_path / "venv", f"{distributions['wheel']}[images]", TOOLS / "python"
    )
    run_command("uv", "pip", "install", "hypothesis", "psutil", "pytest", "pytest-timeout", env=env)
    test_paths = [
        "tests/integration/test_checkpoints.py",
        "tests/integration/test_new_python.py",
        "tests/ordering/test_order.py",
        "tests/worker/test_catalog.py",
    ]
    selection = ["-k", "not array_record"]  # ArrayRecord has no build for this version.
    result = run_command("python", "-m", "pytest", *test_paths, *selection, env=env, cwd=clone)
    assert "skipped" not in result.stdout


@pytest.fixture(scope="module")
def minimal_env(distributions, tmp_path_factory):
    return create_environment(tmp_path_factory.mktemp("minimal"), distributions["wheel"])


def get_suggested_command(pipeline, env, directory):
    """Returns the install command that the error of `pipeline` suggests, adapted to uv."""
    (directory / "file").write_bytes(b"...")
    code = f"from feedline import pipeline as fp; print(*fp.{pipeline})"
    error = run_command(
        "python", "-c", code, should_succeed=False, env=env, cwd=directory
    ).stderr.splitlines()[-1]
    return ["uv", *shlex.split(re.search(r"In a clone of Feedline, run: (pip .*\")", error)[1])]


@pytest.mark.parametrize(
    ("pipeline", "package"),
    [
        ("read_array_record('file')", "array-record"),
        ("read_text('gs://bucket/file')", "gcsfs"),
        ("read_text('http://127.0.0.1:1/file')", "aiohttp"),
        ("read_text('s3://bucket/file')", "s3fs"),
        ("range(1).apply_tf_data(lambda rows: rows)", "tensorflow"),
    ],
)
def test_missing_extra_error_suggests_install_command(
    pipeline, package, minimal_env, clone, tmp_path
):
    command = get_suggested_command(pipeline, minimal_env, tmp_path)
    assert f"+ {package}==" in run_command(*command, "--dry-run", env=minimal_env, cwd=clone).stderr


def test_images_decode_after_suggested_install_command(distributions, clone, tmp_path):
    env = create_environment(tmp_path / "venv", distributions["wheel"])
    Image.new("RGB", (1, 1), (7, 8, 9)).save(tmp_path / "dot.png")
    pipeline = "from_items([{'a': open('dot.png', 'rb').read()}]).decode_image('a')"
    run_command(*get_suggested_command(pipeline, env, tmp_path), env=env, cwd=clone)
    code = f"from feedline import pipeline as fp; print(*fp.{pipeline})"
    assert "[[[7, 8, 9]]]" in run_command("python", "-c", code, env=env, cwd=tmp_path).stdout
