"""Makes `ckpt_path="last"` find the newest checkpoint, whatever a killed save has left."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_lockstep.checkpoint import saving
from lightning_lockstep.patches import Patches

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def run_finding_last(trainer: "Trainer", function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run what the Trainer launches, in each rank's process. It chooses its checkpoint before it calls a strategy."""
    with Patches() as patches:
        for callback in trainer.checkpoint_callbacks:
            if hasattr(callback, "_find_last_checkpoints"):
                patches.wrap(callback, "_find_last_checkpoints", _find_last, callback)
        return function(*args, **kwargs)


def _find_last(callback: Any, stock: Callable[["Trainer"], set[str]], trainer: "Trainer") -> set[str]:
    """Lightning would miss a checkpoint that is set aside, and take any folder of that name, by the folder's time."""
    folder = os.fspath(callback._ModelCheckpoint__resolve_ckpt_dir(trainer))
    if "://" in folder.removeprefix("file://"):
        return stock(trainer)
    saving.put_back(folder)
    times = {path: time for path in stock(trainer) if (time := saving.saved_at(path)) is not None}
    return {max(sorted(times), key=times.__getitem__)} if times else set()
