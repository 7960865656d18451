"""From the `compression` argument to a compressor."""

import copy

from lightning_lockstep.compression.casts import DTYPES, Cast
from lightning_lockstep.compression.compressor import Compressor
from lightning_lockstep.compression.int8 import Int8
from lightning_lockstep.compression.powersgd import PowerSGD

_CHOICES = "'fp16', 'bf16', 'int8', 'powersgd', an instance of a Compressor such as PowerSGD(rank=4), or None"


def make_compressor(spec: str | Compressor | None) -> Compressor | None:
    """Make the compressor that `spec` names. An instance is copied, so that no state is shared."""
    if spec is None or isinstance(spec, Compressor):
        return copy.deepcopy(spec)
    if not isinstance(spec, str):
        raise TypeError(f"`compression` must be {_CHOICES}, not {spec!r}.")
    name = spec.strip().lower()
    if name in DTYPES:
        return Cast(DTYPES[name])
    if name == "none":
        return None
    if name == "int8":
        return Int8()
    if name == "powersgd":
        return PowerSGD()
    raise ValueError(f"There is no compression={spec!r}. Choose {_CHOICES}.")
