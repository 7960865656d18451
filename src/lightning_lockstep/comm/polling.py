"""Sleeps until sockets are ready, on any system."""

import selectors
import socket
from collections.abc import Mapping

READ, WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE
# Windows has no poll. Elsewhere select cannot take high descriptors, and epoll costs more to set up than it saves.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


def wait_for(events: Mapping[socket.socket, int], seconds: float) -> None:
    with _Selector() as selector:
        for connection in filter(events.get, events):
            selector.register(connection, events[connection])
        selector.select(min(seconds, 3600))
