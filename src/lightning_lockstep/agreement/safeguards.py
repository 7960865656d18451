"""Released checkpoints name this module where their hyperparameters hold a `Safeguards`."""

from lightning_lockstep.control import Safeguards

__all__ = ["Safeguards"]
