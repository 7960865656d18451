import pytest

from lightning_lockstep.control import watchdog
from tests.control.faults import Fault


@pytest.fixture(autouse=True)
def impatient_watchdog(monkeypatch):
    monkeypatch.setattr(watchdog, "_GRACE_SECONDS", 0.3)
    monkeypatch.setattr(watchdog, "_KILL_SECONDS", 2.0)
    monkeypatch.setattr(watchdog, "_STALL_SECONDS", 0.6)


@pytest.fixture
def fault():
    return Fault()
