import pytest

from lightning_lockstep.comm import aborts
from lightning_lockstep.control import watchdog
from tests.control.faults import Fault
from tests.support.simulator import communicator


@pytest.fixture(autouse=True)
def impatient_watchdog(monkeypatch):
    monkeypatch.setattr(watchdog, "_GRACE_SECONDS", 0.3)
    monkeypatch.setattr(watchdog, "_KILL_SECONDS", 2.0)
    monkeypatch.setattr(watchdog, "_STALL_SECONDS", 0.6)
    monkeypatch.setattr(aborts, "_DRAIN_SECONDS", 1.0)
    monkeypatch.setattr(aborts, "_ABORT_SECONDS", 0.5)


@pytest.fixture(autouse=True)
def hosts_run_ahead(monkeypatch):
    monkeypatch.setattr(communicator, "PATIENCE_SECONDS", 0.05)


@pytest.fixture
def fault():
    return Fault()
