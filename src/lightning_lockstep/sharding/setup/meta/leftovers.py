"""Values for the recorded tensors that are neither parameters nor buffers.

Note [Leftover tensors]
Set-up finds a layer's attributes, but no tensor in a closure or a global. Such a tensor stays watched, and gets its
values when it is first used after set-up. A view of a buffer then becomes a view of the real buffer.
"""

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.sharding.setup.meta.history import Contents, History, MetaView, history_of, memory_of


def refuse_lost(names: list[str]) -> None:
    if names:
        raise RuntimeError(
            f"The values of {names[0]} are lost: they depend on a tensor that was made on the meta device outside "
            "init_module(empty_init=True). Make that tensor inside the same block, or on CPU."
        )


def make_real(tensor: Tensor, name: str) -> None:
    """Give a recorded tensor its values, in place. Tensors that shared a storage still do."""
    view = MetaView.of(tensor)
    history = view.history
    if history.contents is Contents.LOST:
        refuse_lost([name])
    if history.contents is Contents.UNRECORDED:
        return
    with torch.inference_mode(False), torch_compat.without_function_hooks():
        if history.memory is None:
            history.memory = memory_of(view)
        _take_values(tensor, view.in_memory({history: history.memory}, history.memory.device))


def fill_if_left_over(tensor: Tensor, set_up_at: int, needs_values: bool) -> None:
    """See Note [Leftover tensors]. `set_up_at` is the number of the first operation after the last set-up."""
    history = history_of(tensor)
    if history is None or isinstance(tensor, nn.Parameter):
        return
    name = f"a tensor of shape {tuple(tensor.shape)}"
    if history.heir is not None:
        if not _follow_heir(tensor, history) and needs_values:
            raise RuntimeError(
                f"The program uses {name} that was taken from {history.heir.name} on the meta device, and that cannot "
                "follow it through set-up. Take that view where you use it, or keep a clone() of it."
            )
    elif history.memory is not None or (not history.is_registered and history.writes[0].number < set_up_at):
        make_real(tensor, name)


def _follow_heir(tensor: Tensor, history: History) -> bool:
    """Make the tensor a view of the buffer that it was a view of. Return False if it would stay without values."""
    assert history.heir is not None
    heir, was = history.heir.tensor(), history.heir.view
    if heir is not None and heir.is_meta:  # set-up is under way
        return True
    if heir is None or type(heir) is not Tensor or not was.covers_storage:
        return False
    if (heir.dtype, heir.shape, heir.stride()) != (tensor.dtype, was.shape, was.stride):
        return False
    with torch.inference_mode(False), torch_compat.without_function_hooks():
        offset = heir.storage_offset() + tensor.storage_offset()
        _take_values(tensor, heir.detach().as_strided(tensor.shape, tensor.stride(), offset))
    return True


def _take_values(tensor: Tensor, real: Tensor) -> None:
    torch_compat.swap_contents(tensor, real.detach().requires_grad_(tensor.requires_grad))
