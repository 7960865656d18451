"""Ranks compare notes: who is where, who has data, who is gone."""

from lightning_lockstep.agreement.meeting import gather, meet, together, used_anywhere
from lightning_lockstep.agreement.models import broadcast_tensors, compare_models, sync_buffers
from lightning_lockstep.agreement.predictions import gather_predictions
from lightning_lockstep.agreement.safeguards import Safeguards
from lightning_lockstep.agreement.watch import Watch

__all__ = [
    "Safeguards",
    "Watch",
    "broadcast_tensors",
    "compare_models",
    "gather",
    "gather_predictions",
    "meet",
    "sync_buffers",
    "together",
    "used_anywhere",
]
