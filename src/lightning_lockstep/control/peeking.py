"""Lets a rank look where the others are, without taking them out of the calls that they have come to."""

import os

from lightning_lockstep.control.call_log import Call
from lightning_lockstep.control.checks import PEEKING, Checker, Round, tag_of
from lightning_lockstep.control.places import call_site

EDIT = Call("editing sharded tensors")

_READING = tag_of("reading sharded tensors")
_EDITING = tag_of(EDIT.name)


def peek(checker: Checker, payload: bytes = b"", detail: str = "") -> Round:
    """Look where the others are, once those that go first have had their turn."""
    while True:
        latest = checker.check(Call(PEEKING), payload=payload, detail=detail)
        if min(map(_turn_of, latest.payloads)) == _turn_of(payload):
            return latest


def reader_payload(name: str, stamp: int) -> bytes:
    """What a rank peeks with before a read. It is equal on ranks that come from one line and with one stamp."""
    line = os.path.basename(call_site())  # nodes may have the code in other folders
    return _READING + tag_of(name + line) + str(stamp).encode()


def editor_payload(position: int) -> bytes:
    """What a rank peeks with before an edit. An earlier edit's sorts first."""
    return _EDITING + position.to_bytes(8, "big")


def _turn_of(payload: bytes) -> tuple[int, bytes]:
    """Orders ranks that peek in one round: those that read go first, then those at the earliest edit, then the rest."""
    if payload.startswith(_READING):
        return 0, b""
    return (1, payload) if payload.startswith(_EDITING) else (2, b"")
