"""Stops a run for a fault that only the device can see, without making the host wait for it."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class _Alarm(NamedTuple):
    is_raised: Tensor  # on the host, once `arrival` has passed
    arrival: torch.Event
    stop: Callable[[], None]


class Alarms:
    """The host runs ahead of the device, so it learns of a fault a few steps late, but always before it saves."""

    def __init__(self) -> None:
        # In the first steps the host waits anyway.
        self.waits = True
        self._pending: deque[_Alarm] = deque()

    def set(self, is_raised: Tensor, stop: Callable[[], None]) -> None:
        """Call `stop` if `is_raised` turns out to be true."""
        if self.waits or is_raised.is_cpu:
            if is_raised:
                stop()
            return
        on_host = torch.empty((), dtype=torch.bool, device="cpu", pin_memory=True)
        on_host.copy_(is_raised, non_blocking=True)
        arrival = torch.Event(is_raised.device)
        arrival.record()
        self._pending.append(_Alarm(on_host, arrival, stop))

    def check(self, wait: bool = False) -> None:
        """Act on the alarms that have arrived, or with `wait` on all."""
        while self._pending and (wait or self._pending[0].arrival.query()):
            alarm = self._pending.popleft()
            if wait:
                alarm.arrival.synchronize()
            if alarm.is_raised:
                alarm.stop()
