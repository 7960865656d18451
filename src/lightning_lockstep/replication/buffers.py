"""Gives all replicas rank 0's persistent buffers.

A buffer that is not persistent is a rank's own, as a cache or the state of its samples is. So is a persistent one
while it has another shape on some rank, or is None there: a table may grow with the data.
"""

import zlib
from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.replication.state import broadcast_tensors

# The shape and the dtype of each buffer, by name.
_Layout = dict[str, tuple[torch.Size, torch.dtype]]


class SharedBuffers:
    """The persistent buffers of one module, but for the `ignored` names."""

    def __init__(self, module: nn.Module, ignored: Collection[str] = ()) -> None:
        self._module = module
        self._ignored = ignored
        self._layers = _prefixed_layers(module)
        self._noted: dict[str, Tensor] = {}
        self._layout: _Layout = {}
        self._checksum = 0
        # The names that were last found alike on all ranks, and the checksums of the layouts then.
        self._alike: list[str] = []
        self._compared: list[int] = []

    def note_layout(self) -> int:
        """Record which buffers there are now, and return a checksum of that for a sync point. It is 0 without any."""
        self._noted = self._find()
        layout = {name: (buffer.shape, buffer.dtype) for name, buffer in self._noted.items()}
        if layout != self._layout:
            self._layout = layout
            self._checksum = zlib.crc32(repr(layout).encode()) if layout else 0
        return self._checksum

    def sync(
        self, context: ParallelContext, ranks: dist.ProcessGroup | None = None, layouts: list[int] | None = None
    ) -> None:
        """Every rank calls it. `layouts` has each one's last `note_layout`, if a sync point has carried them."""
        if layouts is None:
            self._layers = _prefixed_layers(self._module)
            if not torch_compat.has_room_for_buffers(layer for _, layer in self._layers):
                return
            layouts = context.control.sync("syncing buffers", self.note_layout())
        names = self._alike_everywhere(context, layouts)
        if not names:
            return
        found = self._find()
        buffers = [self._as_noted(name, found.get(name)) for name in names]
        context.announce(f"syncing {sum(buffer.numel() for buffer in buffers)} buffer values")
        for device in dict.fromkeys(buffer.device for buffer in buffers):
            group = context.group(ranks or context.dims.model, device)
            broadcast_tensors([buffer for buffer in buffers if buffer.device == device], group)

    def _find(self) -> dict[str, Tensor]:
        """A buffer that several layers hold goes by each one's name, so that the ranks agree on the names."""
        buffers = torch_compat.own_persistent_buffers(self._layers)
        return {name: b for name, b in buffers.items() if name not in self._ignored and not nn.parameter.is_lazy(b)}

    def _alike_everywhere(self, context: ParallelContext, layouts: list[int]) -> list[str]:
        if len(set(layouts)) == 1:
            return list(self._layout)
        if layouts != self._compared:
            context.announce("comparing the shapes of buffers")
            first, *others = context.world.channel.gather_objects(self._layout)
            self._alike = [name for name, kind in first.items() if all(each.get(name) == kind for each in others)]
            self._compared = layouts
        return self._alike

    def _as_noted(self, name: str, buffer: Tensor | None) -> Tensor:
        """The buffer, or its predecessor if it has been given another shape since the ranks compared."""
        shape, dtype = self._layout[name]
        if buffer is not None and buffer.shape == shape and buffer.dtype == dtype:
            return buffer
        return self._noted[name]


def _prefixed_layers(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(f"{name}." if name else "", layer) for name, layer in module.named_modules()]
