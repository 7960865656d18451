"""Keeps weights that an abort has spoiled from being saved or trained on. See Note [Aborts]."""

import weakref
from typing import NamedTuple

from torch import nn
from torch.utils.hooks import RemovableHandle

from lightning_lockstep.comm import LockstepError


class NotSaved(LockstepError):
    """A job that is ending has no whole and sound state to save."""


class _Mark(NamedTuple):
    failure: str
    hooks: list[RemovableHandle]


_marks: weakref.WeakKeyDictionary[nn.Module, _Mark] = weakref.WeakKeyDictionary()


def mark_spoiled(model: nn.Module, failure: str) -> None:
    """Make `state_dict` and `forward` raise on each module that has tensors, until it loads a state dict."""
    for module in model.modules():
        has_tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if has_tensors and module not in _marks:
            hooks = [module.register_state_dict_pre_hook(_refuse), module.register_forward_pre_hook(_refuse)]
            _marks[module] = _Mark(failure, hooks)
            # This one stays, since a hook cannot remove itself.
            module.register_load_state_dict_post_hook(unmark)


def unmark(model: nn.Module, *_: object) -> None:
    """The model gets new weights."""
    for module in model.modules() if _marks else ():
        mark = _marks.pop(module, None)
        for hook in mark.hooks if mark else ():
            hook.remove()


def describe_spoiling(failure: str | None) -> str:
    return (
        f"{failure} A collective was cut short, so the last step may have run on data that never arrived. These "
        "weights are not saved or used any more: go on from the last checkpoint."
    )


def _refuse(module: nn.Module, *_: object) -> None:
    if module in _marks:
        raise NotSaved(describe_spoiling(_marks[module].failure))
