"""A second Python that has the third-party libraries of a site, and no fedspan.

`python -m tests.shipping.other_python` builds it ahead of the first test that needs it.
"""

import importlib.metadata
import subprocess
import sys
import sysconfig
from pathlib import Path

from endpoint_functions.common.locks import locked
from tests import conda_forge

VERSION = "3.13" if sys.version_info[:2] == (3, 12) else "3.12"
TORCH = importlib.metadata.version("torch").partition("+")[0]
FOLDER = Path(__file__).parents[2] / ".venv" / f"python{VERSION}-torch{TORCH}"
TORCH_NEEDS = [
    "filelock",
    "fsspec",
    "jinja2",
    "networkx",
    "setuptools",
    "sympy",
    "typing-extensions",
]
SITE_NEEDS = ["cloudpickle", "numpy", "pydantic", "safetensors", "zstandard"]


def build():
    """The environment's interpreter."""
    python = FOLDER / "bin" / "python"
    FOLDER.parent.mkdir(exist_ok=True)
    with locked(Path(f"{FOLDER}.lock"), 3600, fix="Clone to another disk"):
        marker, needs = FOLDER / "complete", " ".join(SITE_NEEDS)
        if python.exists() and marker.exists() and marker.read_text() == needs:
            return python
        programs = conda_forge.install(FOLDER.parent / f"python{VERSION}", f"python={VERSION}")
        subprocess.run([programs / "python", "-m", "venv", "--clear", FOLDER], check=True)
        install = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*install, *TORCH_NEEDS, *SITE_NEEDS], check=True)
        subprocess.run([*install, "--no-deps", f"torch=={TORCH}"], check=True)
        # The gigabytes of CUDA libraries that torch links to are the same for every Python.
        cuda = Path(sysconfig.get_path("purelib")) / "nvidia"
        if cuda.exists():
            (FOLDER / "lib" / f"python{VERSION}" / "site-packages" / "nvidia").symlink_to(cuda)
        subprocess.run([python, "-c", "import torch"], check=True)
        marker.write_text(needs)
    return python


if __name__ == "__main__":
    print(build())
