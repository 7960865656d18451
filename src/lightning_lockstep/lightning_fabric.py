"""The strategies for `lightning_fabric.Fabric`."""

from lightning_fabric.strategies.ddp import DDPStrategy as _LightningDDPStrategy

from lightning_lockstep.adapters.fabric import FabricDDP, FabricFSDP
from lightning_lockstep.adapters.lightning_compat.contract import NAMESPACES

__all__ = ["DDPStrategy", "FSDPStrategy"]


class DDPStrategy(FabricDDP, _LightningDDPStrategy):  # type: ignore[misc]
    """Every rank holds the whole model."""

    namespace = NAMESPACES["lightning_fabric"]


class FSDPStrategy(FabricFSDP, _LightningDDPStrategy):  # type: ignore[misc]
    """Every rank holds a share of the weights, gradients and optimizer state."""

    namespace = NAMESPACES["lightning_fabric"]
