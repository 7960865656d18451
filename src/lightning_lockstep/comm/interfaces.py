"""The addresses that a rank offers to the others.

No rank can tell which of its addresses the others reach: a bridge such as cni0 looks like any other interface. So it
offers each that the user has chosen or that the job's backend may be using, and the callers find out.
"""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from lightning_lockstep.comm.health import LockstepError

_VARIABLES = {"gloo": "GLOO_SOCKET_IFNAME", "nccl": "NCCL_SOCKET_IFNAME"}
_SYSTEM_FILE = "/etc/nccl.conf"
# nccl takes these only if there is no other.
_LAST_RESORTS = ("docker", "virbr", "lo")

# The IP addresses of each interface.
Interfaces = dict[str, list[str]]


class _Choice(NamedTuple):
    """The value of a backend's variable."""

    backend: str
    value: str
    # The file that sets it, if the environment does not.
    file: str | None = None

    def __str__(self) -> str:
        setting = f"{_VARIABLES[self.backend]}={self.value}"
        return setting if self.file is None else f"{setting} in {self.file}"

    def binds(self, backend: str) -> bool:
        """Whether the job's backend keeps to it. For one that we do not know, we take the environment at its word."""
        is_known = any(name in backend for name in _VARIABLES)
        return self.backend in backend if is_known else self.file is None

    def pick(self, names: Iterable[str]) -> list[str]:
        """The interfaces that it selects. gloo takes whole names. nccl takes prefixes, with = and ^."""
        words = [word.strip() for word in self.value.lstrip("^=").split(",") if word.strip()]
        if self.backend == "gloo":
            return [word for word in words if word in names]
        excludes = self.value.startswith("^")
        is_exact = self.value.removeprefix("^").startswith("=")
        return [name for name in names if (name in words if is_exact else name.startswith(tuple(words))) != excludes]


def own_addresses(backend: str, spans_hosts: bool) -> list[str]:
    """The addresses to listen on, with the best first. `backend` is the job's, such as "cpu:gloo,cuda:nccl".

    The job starts without the variables of a backend that it does not use. So those are preferred, but not relied on.
    """
    interfaces = _interfaces()
    addresses: list[str] = []
    choices = _choices(with_files=spans_hosts)
    for choice in choices:
        picked = _addresses(interfaces, choice.pick(interfaces))
        addresses += picked
        if picked and choice.binds(backend):
            return _distinct(addresses)
    if binding := [choice for choice in choices if choice.binds(backend)]:
        raise LockstepError(
            f"{binding[0]} picks no interface that has an address on {socket.gethostname()}. "
            f"Choose from {', '.join(interfaces)}."
        )
    if spans_hosts:
        # Without its variable, gloo uses the host's name.
        unchosen = _of_host_name() if addresses and backend == "gloo" else _by_default(interfaces)
        addresses += [address for address in unchosen if not _is_loopback(address)]
    loopback = [address for address in _addresses(interfaces, interfaces) if _is_loopback(address)]
    return _distinct(addresses or loopback or ["127.0.0.1"])


def host_identity() -> str:
    """A text that is equal for the processes that share a loopback interface."""
    try:
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        host = f"{kernel} {os.readlink('/proc/thread-self/ns/net')}"  # containers may share a name, or only a network
    except OSError:
        host = socket.gethostname()
    interfaces = _interfaces()
    return f"{host} {_addresses(interfaces, interfaces)[:1]}"  # clones of a virtual machine differ only in addresses


def _interfaces() -> Interfaces:
    """This host's interfaces in the kernel's order, which nccl follows. Those that are down come last."""
    down = _down()
    table = sorted(psutil.net_if_addrs().items(), key=lambda row: row[0] in down)
    families = (socket.AF_INET, socket.AF_INET6)
    return {name: [each.address for each in addresses if each.family in families] for name, addresses in table}


def _down() -> set[str]:
    return {name for name, state in psutil.net_if_stats().items() if not state.isup}


def _addresses(interfaces: Interfaces, names: Iterable[str]) -> list[str]:
    """The addresses of some interfaces, with loopback last.

    Link-local IPv6 addresses count only if no other leads out of the host: each container's veth has one.
    """
    addresses = [address for name in names for address in interfaces[name]]
    routable = [address for address in addresses if "%" not in address]
    is_enough = not all(map(_is_loopback, routable))
    return sorted(routable if is_enough else addresses, key=_is_loopback)


def _distinct(addresses: Iterable[str]) -> list[str]:
    """Each address once. All loopback addresses lead to the same place, so the first stands for them."""
    by_place: dict[str, str] = {}
    for address in addresses:
        by_place.setdefault("loopback" if _is_loopback(address) else address, address)
    return list(by_place.values())


def _choices(with_files: bool) -> list[_Choice]:
    choices = [_Choice(backend, os.environ.get(variable, "")) for backend, variable in _VARIABLES.items()]
    if with_files and _VARIABLES["nccl"] not in os.environ:
        choices += _choices_in_files()[:1]
    return [choice for choice in choices if choice.value]


def _choices_in_files() -> list[_Choice]:
    """What nccl's configuration files set. The first setting stands."""
    choices = []
    for file in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), _SYSTEM_FILE):
        with contextlib.suppress(OSError):
            for line in Path(file).read_text(errors="replace").splitlines():
                variable, _, value = line.partition("=")
                if variable == _VARIABLES["nccl"]:
                    choices.append(_Choice("nccl", value, file))
    return choices


def _by_default(interfaces: Interfaces) -> list[str]:
    """All that nccl may take by itself. InfiniBand is the fastest, and the route to the first node the surest."""
    down = _down()
    up = [name for name in interfaces if name not in down]
    infiniband = _addresses(interfaces, [name for name in up if name.startswith("ib")])
    others = _addresses(interfaces, [name for name in up if not name.startswith(_LAST_RESORTS)])
    return infiniband + _towards(os.environ.get("MASTER_ADDR")) + (others or _addresses(interfaces, up))


def _towards(host: str | None) -> list[str]:
    """This host's addresses on the routes to `host`."""
    addresses = []
    for family, target in _resolve(host):
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # sends nothing, but picks the route
            addresses.append(probe.getsockname()[0])
    return addresses


def _of_host_name() -> list[str]:
    return [target[0] for _, target in _resolve(socket.gethostname())]


def _resolve(host: str | None) -> list[tuple[socket.AddressFamily, Any]]:
    try:
        return [(family, target) for family, *_, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)]
    except OSError:
        return []


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
