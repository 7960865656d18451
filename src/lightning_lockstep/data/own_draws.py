"""Random numbers that differ between ranks which otherwise draw the same ones."""

import torch
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.data.generators import TorchGenerator, mixed


class OwnDraws:
    """Between `begin` and `end`, the device's generator gives the numbers of this `place`.

    The generator's seed tells which numbers it gives, so a checkpoint may restore its state at any point.
    """

    def __init__(self, device: torch.device, place: int) -> None:
        self._device = device
        self._generator = TorchGenerator(device)
        self._place = place
        self._seed = -1
        self._common: Tensor | None = None

    def digest(self) -> int:
        """A checksum of the generator's state."""
        return self._generator.digest(self._generator.get())

    @torch_compat.never_compiled
    def begin(self) -> None:
        generator = self._generator
        state = generator.get()
        if generator.seed_of(state) != self._seed:
            self._common = state
            self._seed = mixed(generator.digest(state), self._place)
            generator.seed(self._seed)

    @torch_compat.never_compiled
    def end(self) -> None:
        generator = self._generator
        if self._common is not None and generator.seed_of(generator.get()) == self._seed:
            generator.set(self._common)
            torch.empty(1, 2, device=self._device).bernoulli_()  # or the next `begin` would give the same numbers
