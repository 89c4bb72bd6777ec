"""Installs this checkout into a new virtual environment, without JAX, which workers never import.

Usage: python deploy/install.py DIRECTORY [EXTRA ...]
"""

import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def list_requirements(extras: list[str]) -> list[str]:
    """Returns a worker's requirements with `extras`. Exits if an extra is not for workers."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = project["optional-dependencies"]
    # The other extras depend on Feedline itself, which pip would look up in a package index.
    worker_extras = [name for name, items in optional.items() if "feedline[" not in "".join(items)]
    for extra in set(extras) - set(worker_extras):
        sys.exit(f"There is no extra {extra!r} for workers, only {', '.join(worker_extras)}.")
    requirements = project["dependencies"] + [item for extra in extras for item in optional[extra]]
    return [requirement for requirement in requirements if not re.match(r"jax\b", requirement)]


def main(directory: str, *extras: str) -> None:
    """Creates a virtual environment in `directory`, and installs Feedline with `extras`."""
    requirements = list_requirements(list(extras))
    venv.create(directory, with_pip=True, symlinks=True)
    pip = [f"{directory}/bin/python", "-m", "pip", "install", "--quiet", "--no-cache-dir"]
    subprocess.run([*pip, "--constraint", ROOT / "constraints.txt", *requirements], check=True)
    subprocess.run([*pip, "--no-deps", ROOT], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 1 else sys.exit(__doc__)
