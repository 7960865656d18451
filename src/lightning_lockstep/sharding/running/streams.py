"""Orders our own work against the streams on which FSDP2 gathers. We learn those when it calls us."""

import contextlib

import torch

from lightning_lockstep.sharding.tensors.edits import edits


class GatherStreams:
    """The streams on which one model computes and gathers. On CPU it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self._device = None if device.type == "cpu" else device
        self._computing: torch.Stream | None = None
        self._copying: torch.Stream | None = None  # on which FSDP2 reads the shards
        self._reading: set[torch.Stream] = set()  # that may not have finished with them
        self._reads_offloaded_shards = False
        self._edits = edits.count

    def before_gathers(self, fsdp_waits: bool = False) -> None:
        """Make the coming gathers wait for edits of the shards. FSDP2 does so only where a forward pass begins."""
        if self._device is None:
            return
        self._computing = torch.accelerator.current_stream(self._device)
        is_edited = self._edits != edits.count
        self._edits = edits.count
        if fsdp_waits or not is_edited:
            return
        if self._copying is None:  # before the very first gather
            self._computing.synchronize()
        else:
            self._copying.wait_stream(self._computing)

    def note_copy(self, is_offloaded: bool) -> None:
        """Note that FSDP2 is copying shards for a gather, on the current stream."""
        if self._device is None:
            return
        stream = torch.accelerator.current_stream(self._device)
        if stream != self._computing:
            self._copying = stream
        self._reading.add(stream)
        self._reads_offloaded_shards |= is_offloaded

    def wait_for_gathers(self) -> None:
        """Make an edit of the shards wait until the gathers so far have read them."""
        while self._reading:
            stream = self._reading.pop()
            if self._reads_offloaded_shards:  # the host makes the edit
                stream.synchronize()
            else:
                torch.accelerator.current_stream(self._device).wait_stream(stream)

    def computing(self) -> contextlib.AbstractContextManager[object]:
        """Leave FSDP2's stream for the one that the model computes on."""
        return contextlib.nullcontext() if self._computing is None else self._computing
