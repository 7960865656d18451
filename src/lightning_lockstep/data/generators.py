"""The global generators of Python, NumPy and torch behind one interface, which is quick enough for every step."""

import contextlib
import ctypes
import hashlib
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

_TWISTER_BYTES = 625 * 4  # its words, and its place in them


def mixed(*numbers: int) -> int:
    """Return a seed of 63 bits that depends on all of `numbers`."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest(), "little") >> 1


class GlobalGenerator:
    def get(self) -> Any:
        """Return the state. Call `seed` or `set` before drawing, or that state may move too."""
        raise NotImplementedError

    def set(self, state: Any) -> None:
        raise NotImplementedError

    def seed(self, seed: int) -> None:
        raise NotImplementedError

    def digest(self, state: Any) -> int:
        """Return a checksum of 32 bits."""
        raise NotImplementedError

    def skip(self) -> None:
        """Draw one number."""
        raise NotImplementedError

    @contextlib.contextmanager
    def borrowed(self, state: Any) -> Iterator[None]:
        """Have another state for a moment."""
        present = self.get()
        self.set(state)
        try:
            yield
        finally:
            self.set(present)


class PythonGenerator(GlobalGenerator):
    def get(self) -> Any:
        return random.getstate()

    def set(self, state: Any) -> None:
        random.setstate(state)

    def seed(self, seed: int) -> None:
        random.seed(seed)

    def digest(self, state: Any) -> int:
        _, words, _ = state
        return hash(words) % 2**32

    def skip(self) -> None:
        random.random()


class NumpyGenerator(GlobalGenerator):
    """Its state is a bit generator. Exchanging those takes a hundredth of the time of `np.random.get_state`."""

    def __init__(self) -> None:
        # Making one is slow. At most two are in use at a time: an anchor's, and an own stream's.
        self._twisters = (np.random.MT19937(0), np.random.MT19937(0))

    def get(self) -> Any:
        return np.random.get_bit_generator()  # type: ignore[attr-defined]

    def set(self, state: Any) -> None:
        if state is not self.get():
            np.random.set_bit_generator(state)  # type: ignore[attr-defined]

    def seed(self, seed: int) -> None:
        first, second = self._twisters
        self.set(second if self.get() is first else first)
        np.random.seed(seed % 2**32)

    def digest(self, state: Any) -> int:
        if isinstance(state, np.random.MT19937):
            return zlib.crc32(ctypes.string_at(state.ctypes.state_address, _TWISTER_BYTES))
        return zlib.crc32(repr(state.state).encode())

    def skip(self) -> None:
        np.random.random()


class TorchGenerator(GlobalGenerator):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = None if device.type == "cpu" else torch.get_device_module(device)
        self._scratch = torch.Generator(device)

    def get(self) -> Tensor:
        state: Tensor = self._module.get_rng_state(self._device) if self._module else torch.get_rng_state()
        return state

    def set(self, state: Tensor) -> None:
        if self._module:
            self._module.set_rng_state(state, self._device)
        else:
            torch.set_rng_state(state)

    def seed(self, seed: int) -> None:
        self.set(self._scratch.manual_seed(seed).get_state())

    def seed_of(self, state: Tensor) -> int:
        return self._scratch.set_state(state).initial_seed()

    def digest(self, state: Tensor) -> int:
        return zlib.crc32(ctypes.string_at(state.data_ptr(), state.numel()))

    def skip(self) -> None:
        torch.rand((), device=self._device)

    @property
    def is_being_captured(self) -> bool:
        """Whether a CUDA graph is being recorded, which forbids reading or setting the state."""
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
