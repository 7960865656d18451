"""Sharding and allocating replace a model's parameters. This leads from an old one to the one in its place."""

from torch import Tensor, nn

_ATTRIBUTE = "_lockstep_successor"


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers. Tied ones appear under each of their names."""
    return dict((*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)))


def note_successor(old: Tensor, new: Tensor) -> None:
    """The new tensor inherits the attributes that the user set on the old."""
    for name, value in vars(old).items():
        vars(new).setdefault(name, value)
    vars(old)[_ATTRIBUTE] = new


def successor_of(tensor: Tensor) -> Tensor:
    while _ATTRIBUTE in vars(tensor):
        tensor = vars(tensor)[_ATTRIBUTE]
    return tensor
