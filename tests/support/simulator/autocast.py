"""Autocast, for the common part of CUDA's lists."""

import torch

from tests.support.simulator.library import kernels, map_tensors

_LOW = "linear mm bmm addmm baddbmm addbmm addmv mv matmul einsum conv1d conv2d conv3d scaled_dot_product_attention"
_FULL = "layer_norm group_norm mse_loss l1_loss nll_loss softmax.int log_softmax.int exp log pow.Tensor_Scalar sum"


def install():
    kernels("_", "AutocastPrivateUse1").fallback(torch.library.fallthrough_kernel)
    aten = kernels("aten", "AutocastPrivateUse1")
    for name in f"{_LOW} {_FULL}".split():
        packet, _, overload = name.partition(".")
        aten.impl(name, _casting(getattr(getattr(torch.ops.aten, packet), overload or "default"), name in _LOW.split()))


def _casting(operator, is_low):
    key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)

    def cast(tensor):
        if not tensor.is_sim or not tensor.is_floating_point() or tensor.dtype == torch.float64:
            return tensor
        return tensor.to(torch.get_autocast_dtype("sim") if is_low else torch.float32)

    def kernel(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(key):
            return operator(*map_tensors(cast, args), **map_tensors(cast, kwargs))

    return kernel
