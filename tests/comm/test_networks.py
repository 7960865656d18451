"""Jobs on two hosts, which are network namespaces with the interfaces of real nodes."""

import os
import socket
import time

import psutil
import pytest
import torch

from lightning_lockstep.checkpoint import wait_for_saves
from lightning_lockstep.comm import sockets
from lightning_lockstep.context import ParallelContext
from tests.support.oracles import oracle
from tests.support.platforms import on
from tests.support.ranks import launch, rank, run_ranks
from tests.support.training import Task, loader, make_trainer, seeded

IPV4 = ("10.1.0.1", "10.1.0.2")
IPV6 = ("fd00:1::1", "fd00:1::2")


def add_bridge(host, name, address):
    """A bridge that leads nowhere. It has a port, or it would count as down."""
    host.run(f"ip link add {name} type bridge")
    host.run(f"ip link add v{name} master {name} up type veth peer name w{name}")
    host.run(f"ip link set w{name} up")
    add_address(host, name, address)


def add_address(host, name, address):
    network = f"{address}/64 nodad" if ":" in address else f"{address}/24"
    host.run(f"ip address add {network} dev {name}")
    host.run(f"ip link set {name} up")


def add_cable(link, name, addresses):
    first, second = link.hosts
    first.run(f"ip link add {name} type veth peer name {name} netns /proc/{os.getpid()}/fd/{second.namespace}")
    for host, address in zip(link.hosts, addresses, strict=True):
        add_address(host, name, address)


def build_nodes(link, addresses):
    """Only eno1 joins them, and it comes last by name and in the kernel's order.

    Docker's bridges have the same address on both. What is sent to the other's cni0 is lost in silence.
    """
    link.hosts[0].run(f"ip link delete {link.hosts[0].interface}")
    form = "fd00:{}::1" if ":" in addresses[0] else "172.{}.0.1"
    for node, host in enumerate(link.hosts):
        for name, network in {"docker0": 17, "br-3f2a": 18, "cni0": 20 + node, "cilium_host": 24 + node}.items():
            add_bridge(host, name, form.format(network))
        elsewhere = form.format(21 - node)
        host.run(f"ip route add {elsewhere} dev cni0")
        host.run(f"ip neighbour add {elsewhere} lladdr 02:00:00:00:00:01 dev cni0")
    add_cable(link, "eno1", addresses)


def wait_for_carriers():
    """The kernel may take a second to count a new interface as up."""
    names = ("docker", "br-", "cni", "cilium", "eno", "ib")
    while not all(state.isup for name, state in psutil.net_if_stats().items() if name.startswith(names)):
        time.sleep(0.02)


def run_on(link, work, master, size=2, run=run_ranks):
    """gloo carries the backend's data, and keeps its variable only until it has connected."""

    def enter(rank):
        link.hosts[2 * rank // size].enter()
        os.environ.update(MASTER_ADDR=master, GLOO_SOCKET_IFNAME="eno1")
        wait_for_carriers()

    def without_gloos_variable():
        del os.environ["GLOO_SOCKET_IFNAME"]
        return work()

    return run(size, without_gloos_variable, nodes=2, before=enter)


def exclude_docker():
    os.environ["NCCL_SOCKET_IFNAME"] = "^docker0,lo"


def master_is_localhost():
    if rank() == 0:
        os.environ["MASTER_ADDR"] = "localhost"


def name_is_loopback():
    """As on Debian, a host knows its own name as 127.0.1.1."""
    resolve = socket.getaddrinfo
    known = {"node0": os.environ["MASTER_ADDR"], f"node{rank()}": "127.0.1.1"}
    socket.gethostname = lambda: f"node{rank()}"
    socket.getaddrinfo = lambda host, *args, **kwargs: resolve(known.get(host, host), *args, **kwargs)
    os.environ["MASTER_ADDR"] = "node0"


def train_and_save(nodes=1):
    """It uses the control channel, the watchdog, the background's channel and a star."""
    trainer = make_trainer("fsdp", {"async_save": True}, devices=1, num_nodes=nodes)
    trainer.fit(seeded(Task), loader(12))
    trainer.save_checkpoint("saved")
    wait_for_saves()
    return dict(torch.load("saved")["state_dict"]) if rank() == 0 else None


@on("sim", "native")
@pytest.mark.sample(3)
@pytest.mark.parametrize("addresses", [IPV4, IPV6], ids=["IPv4", "IPv6"])
@pytest.mark.parametrize("set_up", [exclude_docker, name_is_loopback, master_is_localhost])
def test_a_job_trains_and_saves_beside_bridges(link, addresses, set_up):
    def work():
        set_up()
        return train_and_save(nodes=2)

    build_nodes(link, addresses)
    saved, _ = run_on(link, work, addresses[0])
    torch.testing.assert_close(saved, oracle(train_and_save), atol=1e-5, rtol=0)


def peers_addresses():
    """The addresses at the far ends of the sockets that connecting opens."""
    before = psutil.Process().net_connections()
    ParallelContext.current().control.sync("a test", rank())
    known = {connection.fd for connection in before}
    opened = [each for each in psutil.Process().net_connections() if each.fd not in known]
    torch.distributed.barrier()
    return {each.raddr.ip for each in opened}


def test_many_ranks_find_each_other_past_silent_addresses(link):
    def work():
        exclude_docker()
        return ParallelContext.current().control.sync("a test", rank())

    build_nodes(link, IPV4)
    assert run_on(link, work, IPV4[0], size=6) == [list(range(6))] * 6


@on("sim")
@pytest.mark.parametrize(("conf", "network"), [("", "10.2.0"), ("NCCL_SOCKET_IFNAME=eno2", "10.3.0")])
def test_the_network_is_the_one_that_nccl_takes(link, tmp_path, conf, network):
    def work():
        os.environ["NCCL_CONF_FILE"] = str(tmp_path / "nccl.conf")
        return peers_addresses()

    (tmp_path / "nccl.conf").write_text(conf)
    build_nodes(link, IPV4)
    add_cable(link, "ib0", ("10.2.0.1", "10.2.0.2"))
    add_cable(link, "eno2", ("10.3.0.1", "10.3.0.2"))
    assert run_on(link, work, IPV4[0]) == [{f"{network}.2"}, {f"{network}.1"}]


@pytest.mark.slow
@on("sim")
def test_an_interface_with_only_a_link_local_address_serves(link):
    def work():
        os.environ["NCCL_SOCKET_IFNAME"] = "ib0"
        return {address[:4] for address in peers_addresses()}

    build_nodes(link, IPV4)
    add_cable(link, "ib0", ("fe80::1", "fe80::2"))
    assert run_on(link, work, IPV4[0]) == [{"fe80"}] * 2


def test_a_job_on_one_host_listens_only_on_loopback(link):
    def enter(rank):
        link.hosts[0].enter()
        os.environ.update(MASTER_ADDR="localhost", GLOO_SOCKET_IFNAME="lo")

    def work():
        del os.environ["GLOO_SOCKET_IFNAME"]
        used = peers_addresses()
        with sockets.listen(1) as listener:  # as a star does
            return used, [host for host, _ in listener.address.endpoints]

    assert run_ranks(2, work, before=enter) == [({"127.0.0.1"}, ["127.0.0.1"])] * 2


@on("sim")
def test_hosts_that_cannot_reach_each_other_name_each_address_and_the_variables(link, monkeypatch):
    def work():
        os.environ["NCCL_SOCKET_IFNAME"] = "br-,cni"
        ParallelContext.current()

    monkeypatch.setattr(sockets, "_CONNECT_SECONDS", 0.5)
    build_nodes(link, IPV4)
    first, second = run_on(link, work, IPV4[0], run=launch)
    assert "Rank 1 could not reach rank 0 at 172.18.0.1, 172.20.0.1. Set NCCL_SOCKET_IFNAME" in first.error
    assert "Rank 1 cannot reach rank 0 at 172.18.0.1 (Connection refused), 172.20.0.1 (no answer)." in second.error


def test_all_ranks_hear_of_one_that_lacks_the_interface():
    def work():
        os.environ["GLOO_SOCKET_IFNAME"] += "x" * (rank() == 1)
        ParallelContext.current()

    for outcome in launch(3, work):
        assert "Rank 1 cannot listen for the others: GLOO_SOCKET_IFNAME=lo" in outcome.error


@pytest.mark.slow
@pytest.mark.parametrize("sends", [False, True])
def test_a_silence_is_borne_for_as_long_as_was_asked_and_no_longer(link, sends):
    def silence(connection, seconds):
        """Return whether the connection has survived it."""
        first = link.hosts[0]
        time.sleep(0.9)  # so the last probe is nearly an interval old
        first.run(f"ip route add blackhole {link.hosts[1].address}")
        if sends:
            connection.send(b"x")
        time.sleep(seconds)
        first.run(f"ip route delete blackhole {link.hosts[1].address}")
        time.sleep(3)
        return connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == 0

    def work():
        (connection,) = ParallelContext.current().world.new_sockets("a test", range(2)).values()
        survived = None
        if rank() == 1:
            sockets.keep_alive(connection, 4.5)
            survived = [silence(connection, 3.8), silence(connection, 8)]
        torch.distributed.barrier()
        return survived

    assert run_ranks(2, work, nodes=2, before=lambda rank: link.hosts[rank].enter())[1] == [True, False]
