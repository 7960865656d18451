"""What `.grad` shows while a unit holds its gradients back.

Note [Held-back gradients]
Under no-sync FSDP2 keeps whole gradients out of sight and `.grad` stays None, so `zero_grad` would not drop them. We
put zeros there in their stead, and drop the hidden gradient when those are cleared, by whatever means.
"""

from functools import partial
from itertools import compress

import torch
from torch import Tensor

from lightning_lockstep.sharding.tensors.layout import like
from lightning_lockstep.sharding.tensors.sharded import when_cleared
from lightning_lockstep.torch_compat import FsdpUnit, local_tensor


class Placeholders:
    def __init__(self, fsdp: FsdpUnit) -> None:
        self._fsdp = fsdp
        # By the parameter's index. None where it had a gradient already.
        self._zeros: dict[int, Tensor | None] = {}

    def place(self, held_back: list[bool]) -> None:
        for index, parameter in compress(enumerate(self._fsdp.parameters), held_back):
            if parameter.grad is None:
                parameter.grad = self._zeros[index] = like(parameter, torch.zeros_like(local_tensor(parameter)))
            self._zeros.setdefault(index, None)
            when_cleared(parameter.grad, partial(self._fsdp.drop_gradient, index))

    def drop_others(self) -> None:
        """Drop the hidden gradients that nothing stands in for, which no `zero_grad` could have reached."""
        for index in range(len(self._fsdp.parameters)):
            if index not in self._zeros:
                self._fsdp.drop_gradient(index)

    def remove(self, may_have_been_added_to: bool) -> None:
        placed, self._zeros = self._zeros, {}
        for index, zeros in placed.items():
            parameter = self._fsdp.parameters[index]
            if parameter.grad is not None:
                when_cleared(parameter.grad, None)
                if parameter.grad is zeros and not may_have_been_added_to:
                    parameter.grad = None
