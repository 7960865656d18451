"""The strategies for `lightning.Trainer`."""

from lightning.pytorch import Callback
from lightning.pytorch.strategies.ddp import DDPStrategy as _LightningDDPStrategy

from lightning_lockstep.strategies.contract import NAMESPACES
from lightning_lockstep.strategies.trainer.ddp import TrainerDDP
from lightning_lockstep.strategies.trainer.fsdp import TrainerFSDP
from lightning_lockstep.strategies.trainer.report import Reporting

__all__ = ["DDPStrategy", "FSDPStrategy", "TimeReport"]


class DDPStrategy(TrainerDDP, _LightningDDPStrategy):
    """Every rank holds the whole model."""

    namespace = NAMESPACES["lightning.pytorch"]


class FSDPStrategy(TrainerFSDP, _LightningDDPStrategy):
    """Every rank holds a share of the weights, gradients and optimizer state."""

    namespace = NAMESPACES["lightning.pytorch"]


class TimeReport(Reporting, Callback):
    """Logs where each step's time goes, and prints a table at the end of `fit`."""
