"""Messages in which matrices travel as 8-bit integers, and all else as it is.

A matrix is cut into blocks of equal length. Each is sent as multiples of a step of its own, a 127th of its largest
magnitude. An infinity or a NaN makes the step, and so the whole block, arrive as not finite.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_LONGEST_BLOCK = 256
_FEWEST_VALUES = 16
_LEVELS = 127
_ALIGNMENT = 8


class Payload(NamedTuple):
    """What one rank sends of one tensor to one other."""

    numel: int
    dtype: torch.dtype
    is_quantised: bool

    @classmethod
    def of(cls, shape: Sequence[int], numel: int, dtype: torch.dtype) -> "Payload":
        """Describe `numel` values of a tensor of `shape`. Only matrices are quantised.

        Norms and biases are small and sensitive. A column counts as a vector, as packed 4-bit weights are one.
        """
        is_matrix = len(shape) > 1 and math.prod(shape[1:]) > 1
        is_wide_float = dtype.is_floating_point and dtype.itemsize > 1
        return cls(numel, dtype, is_matrix and is_wide_float and numel >= _FEWEST_VALUES)

    @property
    def working_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def nbytes(self) -> int:
        """Its size in a message."""
        return Slot(self, 0).end


class Slot:
    """A payload's place in a message. Messages are bytes, and both they and the values have a row for each rank."""

    def __init__(self, payload: Payload, start: int) -> None:
        self.payload = payload
        self._start = start
        if payload.is_quantised:
            self._blocks = math.ceil(payload.numel / _LONGEST_BLOCK)
            self._length = math.ceil(payload.numel / self._blocks)
            self._padding = self._blocks * self._length - payload.numel
            # The blocks' steps come first, and their multiples from here on.
            self._middle = start + self._blocks * payload.working_dtype.itemsize
            self.end = self._middle + self._blocks * self._length
        else:
            self.end = start + payload.numel * payload.dtype.itemsize

    def write(self, message: Tensor, values: Tensor, leave_errors: bool = False) -> None:
        """Put `values`, which may be given as bytes, into the message.

        With `leave_errors`, quantised values are replaced by their rounding errors.
        """
        if not self.payload.is_quantised:
            message[:, self._start : self.end].view(values.dtype).copy_(values)
            return
        if values.dtype == torch.uint8:  # and perhaps not aligned
            values = values.flatten().clone().view(self.payload.dtype).view(len(values), -1)
        steps, multiples = self._views(message)
        blocks = (pad(values, (0, self._padding)) if self._padding else values).unflatten(1, multiples.shape[1:])
        work = blocks.abs().to(steps.dtype)
        torch.div(work.amax(2, keepdim=True), _LEVELS, out=steps).clamp_min_(torch.finfo(steps.dtype).tiny)
        multiples.copy_(torch.div(blocks, steps, out=work).round_())
        if leave_errors:
            values.sub_(work.mul_(steps).flatten(1)[:, : self.payload.numel])

    def read(self, message: Tensor, out: Tensor | None = None) -> Tensor:
        """Take the values out of the message, into `out` if it is given, which may be bytes.

        Without `out`, quantised values come in their working dtype.
        """
        if not self.payload.is_quantised:
            values = message[:, self._start : self.end].view(self.payload.dtype if out is None else out.dtype)
            return values if out is None else out.copy_(values)
        steps, multiples = self._views(message)
        if out is not None and out.dtype == self.payload.dtype and not self._padding:
            out.unflatten(1, multiples.shape[1:]).copy_(multiples).mul_(steps)
            return out
        values = multiples.to(steps.dtype).mul_(steps).flatten(1)[:, : self.payload.numel]
        if out is not None and out.dtype == torch.uint8:
            values = values.to(self.payload.dtype).flatten().view(torch.uint8).view(out.shape)
        return values if out is None else out.copy_(values)

    def mean(self, message: Tensor) -> Tensor:
        """The mean of the message's rows, in the working dtype."""
        return self.read(message).mean(0, dtype=self.payload.working_dtype)

    def _views(self, message: Tensor) -> tuple[Tensor, Tensor]:
        steps = message[:, self._start : self._middle].view(self.payload.working_dtype).unsqueeze(2)
        return steps, message[:, self._middle : self.end].view(torch.int8).unflatten(1, (self._blocks, self._length))


class Wire:
    """The layout of a message. No block spans two payloads."""

    def __init__(self, payloads: Iterable[Payload]) -> None:
        self.slots: list[Slot] = []
        self.nbytes = 0
        for payload in payloads:
            self.slots.append(Slot(payload, _aligned(self.nbytes, max(_ALIGNMENT, payload.dtype.itemsize))))
            self.nbytes = self.slots[-1].end
        self.nbytes = _aligned(self.nbytes or 1, 2 * _ALIGNMENT)

    def blank(self, rows: int, device: torch.device) -> Tensor:
        """A message of so many rows that is yet to be written."""
        return torch.empty(rows, self.nbytes, dtype=torch.uint8, device=device)

    def write(self, values: Sequence[Tensor], leave_errors: bool = False) -> Tensor:
        """A new message with one of `values` in each slot. See `Slot.write`."""
        message = self.blank(len(values[0]), values[0].device)
        for slot, each in zip(self.slots, values, strict=True):
            slot.write(message, each, leave_errors)
        return message


def _aligned(position: int, alignment: int) -> int:
    """Round up to a multiple of `alignment`."""
    return position + -position % alignment
