import pytest

from orchestrator.session.session import Session


@pytest.fixture
def sent(monkeypatch):
    """The name of the site and the task, for each that the orchestrator sends."""
    tasks, send = [], Session.send

    def noting(*arguments, **options):
        exchange = send(*arguments, **options)
        tasks.append((exchange.site.name, exchange.task))
        return exchange

    monkeypatch.setattr(Session, "send", noting)
    return tasks
