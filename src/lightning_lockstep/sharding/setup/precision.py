"""The dtypes in which units are gathered and reduced."""

from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy

from lightning_lockstep import torch_compat

AUTOCAST_DTYPES: dict[str | None, torch.dtype] = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
# Under autocast a norm may be handed 32-bit inputs, which 16-bit weights cannot take on every device.
_NORMS = (torch_compat.BatchNorm, torch_compat.InstanceNorm, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


@dataclass(frozen=True)
class Precision:
    """FSDP2's policies for the outermost units and for those inside them, and what is exempt from them."""

    inner: MixedPrecisionPolicy
    outermost: MixedPrecisionPolicy
    buffer_dtype: torch.dtype | None = None
    full_precision_layers: tuple[type[nn.Module], ...] = ()

    @classmethod
    def resolve(
        cls, given: MixedPrecision | MixedPrecisionPolicy | str | None, autocast_dtype: torch.dtype | None
    ) -> "Precision":
        """Combine the option `mixed_precision` with the dtype of Lightning's autocast, if it has one."""
        norms = _NORMS if autocast_dtype else (torch_compat.BatchNorm,)
        if isinstance(given, MixedPrecisionPolicy):
            return cls(given, given, None, norms)
        if isinstance(given, MixedPrecision):
            inner = MixedPrecisionPolicy(given.param_dtype, given.reduce_dtype, None, given.cast_forward_inputs)
            outermost = replace(inner, cast_forward_inputs=given.cast_root_forward_inputs)
            return cls(inner, outermost, given.buffer_dtype, norms + torch_compat.full_precision_classes(given))
        if given is None and autocast_dtype is not None:
            policy = MixedPrecisionPolicy(autocast_dtype, torch.float32, cast_forward_inputs=False)
            return cls(policy, policy, None, norms)
        return cls(MixedPrecisionPolicy(), MixedPrecisionPolicy())

    def keeps_full_precision(self, layer: nn.Module) -> bool:
        """Whether this layer's weights are not cast, although those of other layers are."""
        return self.inner.param_dtype is not None and isinstance(layer, self.full_precision_layers)

    def policy(self, unit: nn.Module, is_outermost: bool) -> MixedPrecisionPolicy:
        if self.keeps_full_precision(unit):
            return MixedPrecisionPolicy()
        return self.outermost if is_outermost else self.inner

    def cast_buffers(self, root: nn.Module) -> None:
        if self.buffer_dtype is None:
            return
        for layer in root.modules():
            if isinstance(layer, self.full_precision_layers):
                continue
            for name, buffer in layer.named_buffers(recurse=False):
                if buffer.is_floating_point():
                    setattr(layer, name, buffer.to(self.buffer_dtype))
