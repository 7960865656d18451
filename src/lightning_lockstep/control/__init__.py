"""Keeps the ranks in step, and ends the job when one is gone. Start reading at `sync_points`."""

from lightning_lockstep.control.call_log import ADVICE, NO_SERVICE, Call, weak_replay
from lightning_lockstep.control.phases import Hooks, Phase
from lightning_lockstep.control.safeguards import Safeguards
from lightning_lockstep.control.services import Service
from lightning_lockstep.control.sync_points import Control

__all__ = ["ADVICE", "NO_SERVICE", "Call", "Control", "Hooks", "Phase", "Safeguards", "Service", "weak_replay"]
