import pytest


@pytest.fixture(autouse=True)
def scratch_home(request, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSPAN_HOME", str(tmp_path / "fedspan"))
    if not request.node.get_closest_marker("services"):
        monkeypatch.setenv("GLOBUS_COMPUTE_USER_DIR", str(tmp_path / "globus"))
        monkeypatch.delenv("GLOBUS_COMPUTE_CLIENT_ID", raising=False)
        monkeypatch.delenv("GLOBUS_COMPUTE_CLIENT_SECRET", raising=False)
