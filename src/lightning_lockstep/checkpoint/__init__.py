"""Saves state to disk, and loads it back.

`saving.py` and `loading.py` are the entry points. `contents.py` says which rank writes what, `state/` says what the
state of an object is, `files/` has the formats, and `storage/` puts a checkpoint in its place in one step.
"""

from lightning_lockstep.checkpoint.format import CheckpointError
from lightning_lockstep.checkpoint.loading import load_checkpoint
from lightning_lockstep.checkpoint.saving import wait_for_saves

__all__ = ["CheckpointError", "load_checkpoint", "wait_for_saves"]
