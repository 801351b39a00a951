import pytest

from pipeline.actuate import removal


@pytest.fixture
def short_taint_wait(monkeypatch):
    monkeypatch.setattr(removal, "TAINT_WAIT", 100)
