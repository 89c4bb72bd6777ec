"""Runs the `python` blocks of a page of the docs, in order, in the current directory.

python run_page.py PAGE WORKER_ADDRESS
"""

import ast
import inspect
import re
import sys
from pathlib import Path

from feedline import pipeline as fp
from feedline.client import Loader

SUPPORT_DIRECTORY = Path(__file__).parent
# Readers start with these pages, so their code must import every name that it uses.
FIRST_PAGES = ("README.md", "tour.md")


def iterate_code_blocks(page, language):
    """Yields each code block of `page` in `language`, with the number of lines above it."""
    text = page.read_text()
    for match in re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        yield match[1], text.count("\n", 0, match.start(1))


def read_setup_script(page):
    """Returns the script that creates the files and variables that `page` assumes, or ""."""
    path = SUPPORT_DIRECTORY / "pages" / f"{page.stem.replace('-', '_')}.py"
    return path.read_text() if path.exists() else ""


def localize_code(code, worker_address):
    """Rewrites `code` to use `worker_address`, loopback ports and relative paths only."""
    code = re.sub(r"[\w.-]+:7070", worker_address, code)
    code = re.sub(r"start_http_server\(\d+\)", "start_http_server(0, '127.0.0.1')", code)
    code = re.sub(r"""(["'])(\w+)://""", r"\1\2/", code)
    return re.sub(r"""(["'])/(?=\w)""", r"\1", code)


def read_first_row(value):
    """Reads a row if `value` is a pipeline or a function that is annotated to return one.

    Pipelines are lazy, so a wrong path or field would otherwise go undetected.
    """
    if inspect.isfunction(value) and value.__annotations__.get("return") is fp.Pipeline:
        value = value()
    if isinstance(value, fp.Pipeline):
        next(iter(value))


def run_page(page, worker_address):
    """Executes the setup script and the code of `page` against the worker at `worker_address`."""
    namespace = {"__name__": "__main__"}
    if page.name not in FIRST_PAGES:
        namespace |= {"fp": fp, "Loader": Loader}
    exec(compile(read_setup_script(page), f"the setup of {page.name}", "exec"), namespace)
    for code, line_offset in iterate_code_blocks(page, "python"):
        for statement in ast.parse("\n" * line_offset + localize_code(code, worker_address)).body:
            if isinstance(statement, ast.Expr):
                read_first_row(
                    eval(compile(ast.Expression(statement.value), page, "eval"), namespace)
                )
                continue
            previous_namespace = namespace.copy()
            exec(compile(ast.Module([statement], []), page, "exec"), namespace)
            for name, value in list(namespace.items()):
                if value is not previous_namespace.get(name):
                    read_first_row(value)


if __name__ == "__main__":
    run_page(Path(sys.argv[1]), sys.argv[2])
