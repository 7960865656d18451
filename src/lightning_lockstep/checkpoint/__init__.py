"""State to disk and back."""

from lightning_lockstep.checkpoint.format import CheckpointError
from lightning_lockstep.checkpoint.loading import load_checkpoint
from lightning_lockstep.checkpoint.saving import wait_for_saves

__all__ = ["CheckpointError", "load_checkpoint", "wait_for_saves"]
