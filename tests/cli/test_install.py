"""A wheel and a git URL, installed outside the checkout, each run the demo."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from orchestrator.storage.history import read_history

CHECKOUT = Path(__file__).parents[2]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check", "-q"]


def call(*command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def as_wheel(source):
    call(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", source / "dist", source)
    return next(source.glob("dist/*.whl"))


def as_git_url(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        call(*git, *step)
    return f"git+{source.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_an_installed_copy_runs_the_demo(package, tmp_path):
    source, home = tmp_path / "source", tmp_path / "venv"
    for name in ("orchestrator", "endpoint_functions"):
        shutil.copytree(CHECKOUT / name, source / name, ignore=shutil.ignore_patterns("*.pyc"))
    for pattern in ("pyproject.toml", "README.md", ".gitignore", "LICENSE*"):
        for file in CHECKOUT.glob(pattern):
            shutil.copy(file, source)
    venv.create(home, symlinks=True)
    # This lends torch and the rest. Python does not follow the .pth files of a folder that a .pth
    # file names, so the checkout's editable install is not lent with them.
    packages = next(home.glob("lib/*/site-packages"))
    (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))
    python = home / "bin/python"
    call(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", package(source))
    shutil.rmtree(source)
    where = "import orchestrator as a, endpoint_functions as b; print(a.__file__, b.__file__)"
    assert all(Path(file).is_relative_to(home) for file in call(python, "-c", where).split())

    said = call(home / "bin/fedspan", "run")

    (run,) = Path("runs").iterdir()
    assert read_history(run)[-1]["test_accuracy"] >= 0.93
    assert str(run / "model.safetensors") in said
