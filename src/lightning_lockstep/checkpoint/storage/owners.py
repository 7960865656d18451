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

# Beside a checkpoint's path, PREFIX + token is a save's marker. With STAGE_SUFFIX, it is where new data waits.
PREFIX = ".lockstep-"
STAGE_SUFFIX = "-stage"
TOKEN = re.compile(r"(?P<host>[0-9a-f]{12})-(?P<process>\d{1,10})-(?P<began>\d{1,12})-[0-9a-f]{6}")
_LONGEST_SAVE_SECONDS = 24 * 3600

_in_use: set[str] = set()


class Owner(enum.Enum):
    """What is known of the process that began a save."""

    ALIVE = enum.auto()
    UNKNOWN = enum.auto()
    GONE = enum.auto()


def this_host() -> str:
    """A name for the processes that can look each other up. Containers and machines may have one host name."""
    marks = [socket.gethostname()]
    with contextlib.suppress(OSError):  # only Linux has these
        marks += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:12]


def new_token() -> str:
    """A name for a save by this process. Its owner counts as alive until it is released."""
    token = f"{this_host()}-{os.getpid()}-{int(time.time())}-{secrets.token_hex(3)}"
    _in_use.add(token)
    return token


def release(token: str) -> None:
    _in_use.discard(token)


def owner_of(name: str) -> Owner:
    """Look up the process behind a token, or behind a leftover's name. See Note [Leftovers]."""
    token = TOKEN.fullmatch(name.removeprefix(PREFIX).removesuffix(STAGE_SUFFIX))
    if not token:
        return Owner.UNKNOWN
    if token["host"] != this_host():
        age = time.time() - int(token["began"])
        return Owner.GONE if age > _LONGEST_SAVE_SECONDS else Owner.UNKNOWN
    process = int(token["process"])
    if process == os.getpid():
        return Owner.ALIVE if token.group() in _in_use else Owner.GONE
    try:
        if os.name == "posix":
            os.kill(process, 0)  # /proc may hide other users' processes
        return Owner.GONE if psutil.Process(process).status() == psutil.STATUS_ZOMBIE else Owner.ALIVE
    except (PermissionError, psutil.AccessDenied):
        return Owner.ALIVE
    except (ProcessLookupError, psutil.NoSuchProcess, OverflowError):
        return Owner.GONE
