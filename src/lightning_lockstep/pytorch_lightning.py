"""The strategies for `pytorch_lightning.Trainer`."""

from pytorch_lightning import Callback
from pytorch_lightning.strategies.ddp import DDPStrategy as _LightningDDPStrategy

from lightning_lockstep.strategies.contract import NAMESPACES
from lightning_lockstep.strategies.trainer.ddp import TrainerDDP
from lightning_lockstep.strategies.trainer.fsdp import TrainerFSDP
from lightning_lockstep.strategies.trainer.report import Reporting

__all__ = ["DDPStrategy", "FSDPStrategy", "TimeReport"]


class DDPStrategy(TrainerDDP, _LightningDDPStrategy):  # type: ignore[misc]
    """Every rank holds the whole model."""

    namespace = NAMESPACES["pytorch_lightning"]


class FSDPStrategy(TrainerFSDP, _LightningDDPStrategy):  # type: ignore[misc]
    """Every rank holds a share of the weights, gradients and optimizer state."""

    namespace = NAMESPACES["pytorch_lightning"]


class TimeReport(Reporting, Callback):  # type: ignore[misc]
    """Logs where each step's time goes, and prints a table at the end of `fit`."""
