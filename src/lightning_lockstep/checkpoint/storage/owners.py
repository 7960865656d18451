"""Whether the process that began a save may still be at work on it.

Note [Leftovers]
Whatever a save leaves lying about has a token in its name, with the writer's host, its process and the time. A lock
would not do: object stores have none, and on some cluster file systems it holds on one node only. A process on this
host can be looked up. One elsewhere counts as alive for a day.
"""

import contextlib
import enum
import hashlib
import os
import re
import secrets
import socket
import time
from pathlib import Path

import psutil

PREFIX = ".lockstep-"
TOKEN = re.compile(r"([0-9a-f]{12})-(\d{1,10})-(\d{1,12})-[0-9a-f]{6}")
_LONGEST_SAVE_SECONDS = 24 * 3600

_in_use: set[str] = set()


class Owner(enum.Enum):
    ALIVE = enum.auto()
    UNKNOWN = enum.auto()
    GONE = enum.auto()


def this_host() -> str:
    """Processes with the same one can look each other up. Containers and machines may share a host name."""
    marks = [socket.gethostname()]
    with contextlib.suppress(OSError):  # only Linux has these
        marks += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:12]


def new_token() -> str:
    """It counts as alive until it is released."""
    _in_use.add(token := f"{this_host()}-{os.getpid()}-{int(time.time())}-{secrets.token_hex(3)}")
    return token


def release(token: str) -> None:
    _in_use.discard(token)


def owner_of(name: str) -> Owner:
    if not (token := TOKEN.fullmatch(name.removeprefix(PREFIX))):
        return Owner.UNKNOWN
    host, process, began = token[1], int(token[2]), int(token[3])
    if host != this_host():
        return Owner.GONE if time.time() - began > _LONGEST_SAVE_SECONDS else Owner.UNKNOWN
    if process == os.getpid():
        return Owner.ALIVE if token[0] in _in_use else Owner.GONE
    try:
        if os.name == "posix":
            os.kill(process, 0)  # /proc may hide other users' processes
        return Owner.GONE if psutil.Process(process).status() == psutil.STATUS_ZOMBIE else Owner.ALIVE
    except (PermissionError, psutil.AccessDenied):
        return Owner.ALIVE
    except (ProcessLookupError, psutil.NoSuchProcess, OverflowError):
        return Owner.GONE
