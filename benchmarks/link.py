"""Two hosts on one machine: network namespaces joined by a veth pair of limited speed.

    with two_hosts() as link:
        ...  # fork; in the child: link.hosts[node].enter()

The namespaces have no names and no route to anywhere else. They last only while a process is in them or holds their
descriptor, so links never collide, and even SIGKILL leaves nothing behind.
"""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

GIGABIT = 10**9

_CLONE_NEWNET = 0x40000000


class LinkUnavailable(RuntimeError):
    """This machine or this user may not make the link. The message says why."""


@dataclass(frozen=True)
class Host:
    address: str
    interface: str
    master_address: str
    namespace: int  # a file descriptor

    def enter(self):
        """Move here, and point torch.distributed at the link. Call it in a forked process, before it starts threads."""
        _libc("setns", self.namespace, _CLONE_NEWNET)
        os.environ.update(MASTER_ADDR=self.master_address, GLOO_SOCKET_IFNAME=self.interface)

    def bytes_sent(self):
        """The interface's own counter, which includes headers and acknowledgements."""
        return self._counters()[8]

    def bytes_received(self):
        return self._counters()[0]

    def run(self, command):
        done = self._visit(lambda: subprocess.run(command.split(), capture_output=True, text=True))
        if done.returncode:
            raise LinkUnavailable(f"`{command}` failed: {done.stderr.strip()}")

    def _counters(self):
        def read():
            with open("/proc/thread-self/net/dev") as table:
                rows = {name.strip(): values for name, _, values in (line.partition(":") for line in table)}
            return [int(value) for value in rows[self.interface].split()]

        return self._visit(read)

    def _visit(self, function):
        return _in_own_thread(("setns", self.namespace, _CLONE_NEWNET), function)


@dataclass(frozen=True)
class Link:
    hosts: tuple[Host, Host]

    def cut(self):
        """Pull the cable: packets vanish, and neither end is told. Any process that has the link may call it."""
        for host in self.hosts:
            host.run(f"ip link set {host.interface} down")


@contextlib.contextmanager
def two_hosts(bits_per_second=GIGABIT):
    """A `Link`, whose first host is the master. Raises `LinkUnavailable` with the reason where there can be none."""
    if sys.platform != "linux":
        raise LinkUnavailable("network namespaces need Linux")
    if not (shutil.which("ip") and shutil.which("tc")):
        raise LinkUnavailable("the programs `ip` and `tc` are not on the path: install iproute2")
    with contextlib.ExitStack() as cleanup:
        hosts = []
        for index in range(2):
            namespace = _new_namespace()
            cleanup.callback(os.close, namespace)
            hosts.append(Host(f"10.0.0.{index + 1}", f"veth{index}", "10.0.0.1", namespace))
        first, second = hosts
        far_end = f"{second.interface} netns /proc/{os.getpid()}/fd/{second.namespace}"
        first.run(f"ip link add {first.interface} type veth peer name {far_end}")
        for host in hosts:
            host.run(f"ip address add {host.address}/24 dev {host.interface}")
            host.run(f"tc qdisc add dev {host.interface} root tbf rate {bits_per_second}bit burst 256kb latency 50ms")
            host.run(f"ip link set {host.interface} up")
            host.run("ip link set lo up")
        yield Link((first, second))


def _new_namespace():
    try:
        return _in_own_thread(("unshare", _CLONE_NEWNET), lambda: os.open("/proc/thread-self/ns/net", os.O_RDONLY))
    except OSError as error:
        raise LinkUnavailable(f"making a network namespace needs root or CAP_SYS_ADMIN ({error})") from None


def _in_own_thread(move, function):
    """A namespace belongs to a thread, so the caller stays where it is."""

    def work():
        _libc(*move)
        return function()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def _libc(name, *arguments):
    # os.setns and os.unshare need Python 3.12.
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
