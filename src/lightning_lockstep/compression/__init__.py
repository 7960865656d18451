"""What is sent in place of a gradient."""

from lightning_lockstep.compression.choice import make_compressor
from lightning_lockstep.compression.compressor import Compressor
from lightning_lockstep.compression.powersgd import PowerSGD

__all__ = ["Compressor", "PowerSGD", "make_compressor"]
