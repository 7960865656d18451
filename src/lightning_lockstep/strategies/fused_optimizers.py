"""Lets the gradients of a fused optimizer be clipped under mixed precision.

Such an optimizer can unscale its gradients as it steps, so Lightning leaves them scaled and refuses to clip them, even
where there is no scaler. But torch's scaler lets them be unscaled beforehand, as for any other optimizer.
"""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from lightning_lockstep.patches import Patches
from lightning_lockstep.strategies.contract import Namespace

_IS_FUSED = "_optimizer_handles_unscaling"


def allow_clipping(namespace: Namespace, plugin: object, patches: Patches) -> None:
    """Wrap a precision plugin, if it is one for mixed precision."""
    amp = namespace.find("plugins.precision.amp:")
    if not isinstance(plugin, amp.MixedPrecision):
        return
    if namespace.is_fabric:
        patches.wrap(plugin, "unscale_gradients", _as_if_not_fused, amp)
    else:
        clipping = _FusedClipping(amp, plugin, namespace.find("core.optimizer:LightningOptimizer"))
        patches.wrap(plugin, "optimizer_step", clipping.step)
        patches.wrap(plugin, "clip_gradients", clipping.clip)


def _as_if_not_fused(amp: object, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with Patches() as patches:
        patches.set(amp, _IS_FUSED, lambda optimizer: False)
        method(*args, **kwargs)


class _FusedClipping:
    """The Trainer's plugin unscales the gradients of other optimizers in its step. We do it for the first clipping."""

    def __init__(self, amp: object, plugin: Any, wrapper_class: Any) -> None:
        self._amp = amp
        self._plugin = plugin
        self._wrapper_class = wrapper_class
        self._is_in_step = False
        self._needs_unscaling = True

    def step(
        self, stock: Callable[..., Any], optimizer: Optimizer, model: Any, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        def noting_closure() -> Any:
            loss = closure()
            # Lightning will not step without a loss, and the scaler refuses to unscale again before it has stepped.
            self._needs_unscaling = loss is not None or not model.automatic_optimization
            return loss

        self._is_in_step = True
        try:
            return stock(optimizer, model=model, closure=noting_closure, **kwargs)
        finally:
            self._is_in_step = False
            self._needs_unscaling = True

    def clip(
        self, stock: Callable[..., None], optimizer: Any, clip_val: float = 0.0, *args: Any, **kwargs: Any
    ) -> None:
        if clip_val <= 0 or not getattr(self._amp, _IS_FUSED)(optimizer):
            return stock(optimizer, clip_val, *args, **kwargs)
        scaler = self._plugin.scaler
        if scaler is not None and self._needs_unscaling:
            scaler.unscale_(optimizer.optimizer if isinstance(optimizer, self._wrapper_class) else optimizer)
            self._needs_unscaling = not self._is_in_step  # outside a step, the scaler itself refuses a second time
        return _as_if_not_fused(self._amp, stock, optimizer, clip_val, *args, **kwargs)
