"""Keeps weights that an abort has spoiled from being saved or trained on. See Note [Aborts]."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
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
    """Make `state_dict` and `forward` raise on each module that training changes, until it has loaded new weights."""
    for module in model.modules():
        is_changed_by_training = bool(_trained_in(module)) or bool(list(module.buffers(recurse=False)))
        if is_changed_by_training and module not in _marks:
            hooks = [module.register_state_dict_pre_hook(_refuse), module.register_forward_pre_hook(_refuse)]
            _marks[module] = _Mark(failure, hooks)
            # This one stays, since a hook cannot remove itself.
            module.register_load_state_dict_pre_hook(_unmark_if_loaded)


@contextlib.contextmanager
def about_to_load() -> Iterator[None]:
    """Let the code inside take a spoiled model's state dict, to see what a checkpoint has to fill."""
    marks = dict(_marks)
    _marks.clear()
    try:
        yield
    finally:
        _marks.update(marks)


def _trained_in(module: nn.Module) -> list[str]:
    return [name for name, parameter in module.named_parameters(recurse=False) if parameter.requires_grad]


def _unmark_if_loaded(module: nn.Module, state: Mapping[str, object], prefix: str, *_: object) -> None:
    if module in _marks and all(prefix + name in state for name in _trained_in(module)):
        for hook in _marks.pop(module).hooks:
            hook.remove()


def describe_spoiling(failure: str | None) -> str:
    return (
        f"{failure} A collective was cut short, so the last step may have run on data that never arrived. These "
        "weights are not saved or used any more: go on from the last checkpoint."
    )


def _refuse(module: nn.Module, *_: object) -> None:
    if module in _marks:
        raise NotSaved(describe_spoiling(_marks[module].failure))
