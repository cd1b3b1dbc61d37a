"""Copies of the users' folders that the releases left."""

import shutil
from pathlib import Path

STORED = Path(__file__).with_name("stored")


def copy_of(release, folder, monkeypatch):
    """`folder` is the working directory. Git keeps no modes, so all becomes private again."""
    shutil.copytree(STORED / f"release-{release}", folder, dirs_exist_ok=True)
    for path in folder.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("FEDSPAN_HOME", str(folder / "home"))
    return folder
