import pytest

from opweld.pytorch.calls import shortcut


@pytest.fixture(autouse=True)
def early_shortcuts(monkeypatch):
    """A change then has to be seen by the seal first, and by the guard after it."""
    monkeypatch.setattr(shortcut, "PATIENCE", 1)
    monkeypatch.setattr(shortcut, "_WORTH", 0)
