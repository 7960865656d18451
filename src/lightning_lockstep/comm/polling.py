"""Sleeps until sockets are ready, on any system."""

import selectors
import socket
from collections.abc import Mapping

READ = selectors.EVENT_READ
WRITE = selectors.EVENT_WRITE
# Windows has no poll. Elsewhere select cannot take high descriptors, and epoll costs more to set up than it saves.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


def wait_for(events: Mapping[socket.socket, int], seconds: float) -> None:
    """Sleep until one of the sockets is ready for its `READ` or `WRITE`, or for `seconds` at most."""
    with _Selector() as selector:
        for connection, event in events.items():
            selector.register(connection, event)
        selector.select(min(seconds, 3600))
