import os
import sys

import pytest

pytest_plugins = ["tests.services.fixtures"]


@pytest.fixture(autouse=True, scope="session")
def scratch_home(tmp_path_factory):
    """Nothing that a test stores by default lands in the real home folder."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDSPAN_HOME", str(home / "fedspan"))
        patch.setenv("FEDSPAN_DATA", str(home / "data"))
        patch.setenv("MPLBACKEND", "Agg")
        yield home


@pytest.fixture(autouse=True)
def scratch_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def scratch_imports(tmp_path):
    """Many tests write a `net.py` of their own, and none may find another's."""
    yield
    sys.path[:] = [entry for entry in sys.path if not entry.startswith(str(tmp_path))]
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


# Tests run side by side, and their models are too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
