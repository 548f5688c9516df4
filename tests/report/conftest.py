import pytest

from muap_fast.report import page


@pytest.fixture
def without_charts(monkeypatch):
    monkeypatch.setattr(page, "render_charts", lambda *_: [])
