"""A star whose data travels by the device's backend, as torch's sends and receives.

Note [Matched transfers]
A send or a receive that the other rank never matches cannot be taken back, and would block the device for good. So the
star's sockets carry one byte each way before every transfer. The sender has its data on the device, and says "ready".
The first rank has room for it, and says "go". From then on neither does anything that could fail. A rank that raises at
any other time closes its sockets, which releases the others before they have begun a transfer. While rank 0 writes,
they wait at a socket and not in the backend.
"""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.comm.group import Group
from lightning_lockstep.comm.health import LinkError
from lightning_lockstep.comm.native import Native
from lightning_lockstep.comm.staging import rounds_of
from lightning_lockstep.comm.star import Star

_SIGNAL = memoryview(b"\1")
_LONGEST_PAUSE = 0.02


class DeviceStar(Star):
    """`backend` has the same ranks as `group`. Only the training thread may use it, like any of its collectives."""

    def __init__(self, group: Group, timeout: float, backend: Group) -> None:
        assert isinstance(backend.transport, Native)
        super().__init__(group, timeout)
        self._backend = backend
        self._native = backend.transport

    def send(self, data: Tensor) -> None:
        for part in rounds_of(data):
            staged = part.to(self._backend.device)
            self._write(0, _SIGNAL)
            self._read(0, memoryview(bytearray(1)))
            self._backend.run("broadcast", staged.nbytes, self._post, dist.isend, staged, 0)

    def receive(self, rank: int, room: Tensor) -> None:
        device = self._backend.device
        for part in rounds_of(room):
            staged = part if part.device == device else torch.empty_like(part, device=device)
            self._read(rank, memoryview(bytearray(1)))
            self._write(rank, _SIGNAL)
            self._backend.run("broadcast", 0, self._receive, staged, rank)
            if staged is not part:
                part.copy_(staged)

    def _receive(self, staged: Tensor, peer: int) -> None:
        """It polls until the data is there. A copy to the host would not return if the peer died meanwhile."""
        self._post(dist.irecv, staged, peer)
        if staged.is_cpu:
            return
        arrived = torch.accelerator.current_stream(staged.device).record_event()
        began = time.monotonic()
        while not arrived.query():
            self._backend.health.check()
            waited = time.monotonic() - began
            if waited > self._timeout:
                raise self._timed_out(peer)
            time.sleep(min(waited / 16, _LONGEST_PAUSE))
        self._backend.health.check()  # an abort ends the transfer too, without its data

    def _post(self, operation: Callable[..., Any], tensor: Tensor, peer: int) -> None:
        """Send or receive on the current stream. As a batch, it needs no nccl communicator for each pair of ranks."""
        native = self._native
        before = torch_compat.collectives_begun(native.process_group, native.device)
        try:
            transfer = dist.P2POp(operation, tensor, group=native.process_group, group_peer=peer)
            for work in dist.batch_isend_irecv([transfer]):
                work.wait()
        except RuntimeError as error:
            raise LinkError(f"A transfer to or from rank {self._name(peer)} failed: {error}") from error
        # gloo counts it among its collectives, where it would pass for one of the user's.
        native.calls += torch_compat.collectives_begun(native.process_group, native.device) - before
