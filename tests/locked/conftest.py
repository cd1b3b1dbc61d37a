import pytest

from orchestrator import federation
from orchestrator.session import cleaning
from tests.locked.clinics import Clinic


@pytest.fixture
def open_clinics(tmp_path, monkeypatch):
    """Makes locked sites in this process, with these numbers of patients or stored names."""
    monkeypatch.setenv("FEDSPAN_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("FEDSPAN_STUDY_DATA", "")
    by_key, real = {}, federation.open_channel

    def channel_of(site, pool_size):
        return by_key.get(site.public_key) or real(site, pool_size)

    monkeypatch.setattr(federation, "open_channel", channel_of)
    monkeypatch.setattr(cleaning, "open_channel", channel_of)

    def make(*sizes):
        names = ("north", "south", "east", "west")
        made = [
            Clinic(rows) if isinstance(rows, str) else Clinic(names[seed], rows, seed)
            for seed, rows in enumerate(sizes)
        ]
        by_key.update({clinic.key: clinic for clinic in made})
        return made

    return make


@pytest.fixture
def clinics(open_clinics):
    return open_clinics(300, 200)


@pytest.fixture
def clinic(open_clinics):
    return open_clinics(300)[0]
