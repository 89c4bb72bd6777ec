"""The docs' code runs, their commands exist, and their links resolve."""

import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack

import click
import pytest

from feedline import client
from feedline import pipeline as fp
from feedline.cli.main import feedline
from harness import ROOT, SUPPORT_DIRECTORY, Worker, write_jsonl
from run_page import iterate_code_blocks, read_setup_script

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")])
COMMAND_PATTERN = r'(?:^|srun )feedline (.*?)(?:$|"\)| [&|>])'
SLOW_IMPORT_PATTERN = (
    r"^(import|from) (tensorflow|orbax|flax|torch|grain|datasets|huggingface_hub)\b"
)


def read_python_code(page):
    return "".join(code for code, _ in iterate_code_blocks(page, "python"))


def get_page_name(page):
    return str(page.relative_to(ROOT))


def make_page_parameter(page):
    is_slow = re.search(
        SLOW_IMPORT_PATTERN, read_setup_script(page) + read_python_code(page), re.MULTILINE
    )
    return pytest.param(page, marks=[pytest.mark.slow] if is_slow else [])


def extract_named_files(page):
    """Returns the code of `page` by file name, for blocks that start with `# name.py`."""
    matches = (
        (re.match(r"# (\w+\.py)\n", code), code) for code, _ in iterate_code_blocks(page, "python")
    )
    return {match[1]: code for match, code in matches if match}


@pytest.fixture(scope="module")
def home(tmp_path_factory, corpus):
    """The working directory of a reader who has followed the README."""
    directory = tmp_path_factory.mktemp("home")
    (directory / "data").mkdir()
    for path in corpus.glob("*.json.gz"):
        shutil.copy(path, directory / "data")
    shutil.copy(corpus / "spiece.model", directory)
    write_jsonl(directory / "chats.jsonl", [{"prompt": "What is a list?", "answer": "A sequence."}])
    (directory / "pipelines.py").write_text(extract_named_files(ROOT / "README.md")["pipelines.py"])
    return directory


@pytest.fixture(scope="module")
def default_worker(home):
    with Worker(home / "pipelines.py", cwd=home) as worker:
        yield worker


@pytest.mark.parametrize(
    "page",
    [make_page_parameter(page) for page in PAGES if read_python_code(page)],
    ids=get_page_name,
)
def test_page_code_runs(page, home, default_worker, tmp_path):
    shutil.copytree(home, tmp_path, dirs_exist_ok=True)
    for name, code in extract_named_files(page).items():
        (tmp_path / name).write_text(code)
    with ExitStack() as stack:
        worker = default_worker
        if (tmp_path / "pipelines.py").read_text() != (home / "pipelines.py").read_text():
            worker = stack.enter_context(Worker(tmp_path / "pipelines.py", cwd=tmp_path))
        result = subprocess.run(
            [sys.executable, SUPPORT_DIRECTORY / "run_page.py", page, worker.address],
            cwd=tmp_path,
            env=os.environ | {"HOME": str(tmp_path), "NO_GCE_CHECK": "true"},
            capture_output=True,
            text=True,
        )
    assert result.returncode == 0, result.stderr
    assert all(line in page.read_text() for line in result.stdout.splitlines()), result.stdout


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_only_other_systems_code_is_not_run(page):
    for code, _ in iterate_code_blocks(page, "py"):
        assert page.parent.name == "moving" and not re.search(r"feedline|fp\.|\bLoader", code), code


def test_readme_lists_every_page():
    pages = map(get_page_name, ROOT.glob("docs/**/*.md"))
    assert [page for page in pages if f"({page})" not in (ROOT / "README.md").read_text()] == []


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_commands_parse(page, home, tmp_path, monkeypatch):
    shutil.copy(home / "pipelines.py", tmp_path)
    (tmp_path / "state.json").write_text("{}")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    for script, _ in iterate_code_blocks(page, "sh"):
        for line in re.findall(COMMAND_PATTERN, script.replace("\\\n", " "), re.MULTILINE):
            name, *arguments = shlex.split(line, comments=True)
            feedline.commands[name].make_context(name, arguments).close()


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_documented_flags_exist(page):
    commands = [feedline, *feedline.commands.values()]
    command_flags = {
        flag
        for command in commands
        for parameter in command.get_params(click.Context(command))
        for flag in parameter.opts
    }
    scripts = [*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("examples/**/*.py")]
    script_flags = {
        flag for path in scripts for flag in re.findall(r'"(--[\w-]+)', path.read_text())
    }
    documented_flags = set(re.findall(r"`(?:feedline [^`]*?)?(--[\w-]+)", page.read_text()))
    assert documented_flags - command_flags - script_flags - {"--set-file"} == set()
    assert set(re.findall(r"`feedline (\w+)", page.read_text())) <= set(feedline.commands)


def test_every_public_name_and_argument_is_documented():
    words = set(re.findall(r"\w+", "".join(page.read_text() for page in ROOT.glob("docs/**/*.md"))))
    public = {name: getattr(module, name) for module in (fp, client) for name in module.__all__}
    for public_class in (fp.Pipeline, client.Loader):
        public |= {
            name: value for name, value in inspect.getmembers(public_class) if name[0] != "_"
        }
    functions = [*filter(inspect.isfunction, public.values()), client.Loader, client.Credentials]
    arguments = {name for function in functions for name in inspect.signature(function).parameters}
    assert (public.keys() | arguments) - words - {"self", "misplaced"} == set()


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
