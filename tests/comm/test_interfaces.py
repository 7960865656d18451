"""Which addresses a rank offers, on hosts whose tables of interfaces are made up."""

import socket
from collections import namedtuple

import psutil
import pytest

import lightning_lockstep as lockstep
from lightning_lockstep.comm import interfaces

Entry = namedtuple("Entry", "family address")
State = namedtuple("State", "isup")
TABLE = {
    "lo": ["127.0.0.1", "::1"],
    "docker0": ["172.17.0.1"],
    "eth2": ["10.0.2.2"],
    "eth1": ["10.0.1.2", "fe80::1%eth1"],
    "eth0": ["10.0.0.2"],
    "br-3f2a": ["172.18.0.1"],
    "ib0": ["fd00::2"],
    "veth7": ["fe80::7%veth7"],
}
DOWN = ["eth2"]


@pytest.fixture
def offered(monkeypatch, tmp_path):
    """Gives the interfaces of the offered addresses. eth0 leads to the first node, and eth1 has the host's name."""

    def offered(backend, spans_hosts=True, nccl=None, gloo=None):
        for variable, value in {"NCCL_SOCKET_IFNAME": nccl, "GLOO_SOCKET_IFNAME": gloo}.items():
            monkeypatch.delenv(variable, raising=False)
            if value is not None:
                monkeypatch.setenv(variable, value)
        names = {address: name for name, addresses in TABLE.items() for address in addresses}
        return " ".join(names[address] for address in interfaces.own_addresses(backend, spans_hosts))

    family = {False: socket.AF_INET, True: socket.AF_INET6}
    table = {name: [Entry(family[":" in address], address) for address in TABLE[name]] for name in TABLE}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: table)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {name: State(name not in DOWN) for name in table})
    monkeypatch.setattr(interfaces, "_towards", lambda host: TABLE["eth0"])
    monkeypatch.setattr(interfaces, "_of_host_name", lambda: TABLE["eth1"][:1])
    monkeypatch.setattr(interfaces, "_SYSTEM_FILE", str(tmp_path / "system.conf"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("NCCL_CONF_FILE", raising=False)
    return offered


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("eth", "eth1 eth0 eth2"),
        ("eth0,eth1", "eth1 eth0"),
        ("ib", "ib0"),
        ("=eth, eth1", "eth1"),
        ("^docker0,lo", "eth1 eth0 br-3f2a ib0 eth2"),
        ("docker", "docker0"),
        ("^=docker0,eth,eth1,eth2", "eth0 br-3f2a ib0 lo"),
        ("^docker,eth,ib,br,veth", "lo"),
        ("veth", "veth7"),
        (None, "ib0 eth0 eth1 br-3f2a"),
        ("", "ib0 eth0 eth1 br-3f2a"),
    ],
)
def test_nccls_variable_is_read_as_nccl_reads_it(offered, value, expected):
    assert offered("nccl", nccl=value) == expected


@pytest.mark.parametrize(
    ("backend", "nccl", "gloo", "expected"),
    [
        ("gloo", "ib", "eth0,eth1", "eth0 eth1"),
        ("gloo", "ib", None, "ib0 eth1"),
        ("gloo", "lo", None, "lo eth1"),
        ("gloo", "wlan", None, "ib0 eth0 eth1 br-3f2a"),
        ("nccl", "ib", "lo", "lo ib0"),
        ("nccl", "ib", "wlan0", "ib0"),
        ("nccl", None, "eth1", "eth1 ib0 eth0 br-3f2a"),
        ("cpu:gloo,cuda:nccl", "ib", None, "ib0"),
        ("xccl", "eth0", None, "eth0"),
    ],
)
def test_only_the_variable_of_the_jobs_backend_is_relied_on(offered, backend, nccl, gloo, expected):
    assert offered(backend, nccl=nccl, gloo=gloo) == expected


@pytest.mark.parametrize(("backend", "choice"), [("nccl", {"nccl": "=eth"}), ("gloo", {"gloo": "eth", "nccl": "eth"})])
def test_a_choice_of_nothing_is_an_error_that_lists_the_interfaces(offered, backend, choice):
    problem = rf"{backend.upper()}_SOCKET_IFNAME==?eth picks no interface.*Choose from lo, docker0"
    with pytest.raises(lockstep.LockstepError, match=problem):
        offered(backend, **choice)


def test_nccls_files_count_in_its_order(offered, tmp_path, monkeypatch):
    (tmp_path / "system.conf").write_text("#NCCL_SOCKET_IFNAME=lo\nNCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME==eth1\n")
    assert offered("nccl") == "eth1"
    (tmp_path / ".nccl.conf").write_text("NCCL_SOCKET_IFNAME=eth0\nNCCL_SOCKET_IFNAME=lo")
    assert offered("nccl") == "eth0"
    assert offered("nccl", nccl="ib") == "ib0"
    assert offered("nccl", spans_hosts=False) == "lo"
    (tmp_path / "other").write_text("NCCL_SOCKET_IFNAME=wlan")
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "other"))
    with pytest.raises(lockstep.LockstepError, match=r"NCCL_SOCKET_IFNAME=wlan in .*other picks no interface"):
        offered("nccl")


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_one_host_keeps_to_loopback_unless_the_user_chooses(offered, backend):
    assert offered(backend, spans_hosts=False) == "lo"
    assert offered(backend, spans_hosts=False, nccl="eth0") == "eth0"
