"""What is sent in place of a gradient."""

from lightning_lockstep.compression.compressor import Compressor

__all__ = ["Compressor"]
