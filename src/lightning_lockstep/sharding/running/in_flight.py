"""The reductions of one model's units that are under way, and the streams that they run on."""

import torch

from lightning_lockstep.comm import Pending
from lightning_lockstep.context import ParallelContext


class ReductionsInFlight:
    def __init__(self) -> None:
        self._pending: list[Pending] = []
        self._streams: set[torch.Stream] = set()
        self._has_been_uneven = False
        self._has_users_divisor = False

    def add(self, pending: Pending | None) -> None:
        if pending is not None:
            self._pending.append(pending)

    def wait(self, keep: int = 0) -> None:
        """Wait for those that run in a background thread, but for the last `keep`."""
        while len(self._pending) > keep:
            self._pending.pop(0).wait()

    def note_stream(self, stream: torch.Stream) -> None:
        self._streams.add(stream)

    def wait_on_device(self, with_host: bool = False) -> None:
        """Make the current stream wait for those on a device. The host must too, before it adds to offloaded shards."""
        for stream in self._streams:
            if with_host:
                stream.synchronize()
            else:
                torch.accelerator.current_stream(stream.device).wait_stream(stream)

    def note_uneven(self, context: ParallelContext) -> None:
        self._has_been_uneven = True
        self._refuse_both(context)

    def note_users_divisor(self, context: ParallelContext) -> None:
        self._has_users_divisor = True
        self._refuse_both(context)

    def _refuse_both(self, context: ParallelContext) -> None:
        """FSDP2 has no getter for the divisor, so an uneven reduction could not apply it."""
        if self._has_been_uneven and self._has_users_divisor:
            raise context.world.health.error(
                "The ranks train different units of a model that was given set_gradient_divide_factor or "
                "set_force_sum_reduction_for_comms. Leave those calls out, and scale the loss instead."
            )
