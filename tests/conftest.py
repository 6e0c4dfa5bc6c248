import signal
import weakref

import pytest

from opweld.backends.cpu import arena, threads
from opweld.schedule import pipeline

pipeline.verifies = True
# Tests ask for more threads than a container may have.
threads.cpu_quota = lambda: None
# A shell starts background jobs with Ctrl-C ignored, and some tests wait for it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """The suite neither reads nor fills the user's cache of compiled code."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPWELD_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("OPWELD_CACHE_MB", raising=False)
        yield


@pytest.fixture(autouse=True)
def own_arenas(monkeypatch):
    """An arena that an earlier test left large makes further calls, which some tests count."""
    monkeypatch.setattr(arena, "_shared", weakref.WeakValueDictionary())
