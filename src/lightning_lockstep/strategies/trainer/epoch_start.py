"""What the `on_train_epoch_start` hooks have set, for a run that resumes inside that epoch.

Lightning does not call them again, and nor do we: one that halves a learning rate would halve it twice. Instead we
compare attributes before and after the hooks, and save those that they assign.
"""

import copy
import types
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from lightning_lockstep.checkpoint.state.modules import parameter_names, plain_name
from lightning_lockstep.checkpoint.state.own_values import is_plain
from lightning_lockstep.strategies.trainer.steps import hooks_in_use
from lightning_lockstep.trees import map_type

_LIBRARIES = ("lightning", "pytorch_lightning", "lightning_lockstep")
# These of Lightning's callbacks set only what is compared here.
_UNDERSTOOD = ("GradientAccumulationScheduler", "BaseFinetuning")
# How far a data set's attributes are followed, as in `subset.dataset.transform.strength`.
_DEPTH = 3

# An object's name, and an attribute of it.
_Place = tuple[str, str]


class EpochSettings:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._before: dict[_Place, object] | None = None
        # All that the hooks have ever assigned. One that assigns the same value again shows only the first time.
        self._assigned: set[_Place] = set()
        self._values: dict[_Place, object] = {}
        self._unsaved: list[str] = []

    def before_hooks(self, loaders: Sequence[object]) -> None:
        if hooks_in_use(self._trainer, "on_train_epoch_start"):
            self._before = self._attributes(loaders)

    def after_hooks(self, loaders: Sequence[object]) -> None:
        before, self._before = self._before, None
        if before is None:
            return
        now = self._attributes(loaders)
        self._assigned |= {place for place, value in now.items() if place not in before or before[place] is not value}
        present = self._assigned & now.keys()
        self._values = {place: _copied(now[place]) for place in sorted(present) if is_plain(now[place])}
        unsaved = sorted(present - self._values.keys())
        self._unsaved = [f"{owner}.{name}" for owner, name in unsaved if not name.startswith("_")]

    def state_dict(self) -> dict[str, Any]:
        return {"values": self._values, "unsaved": self._unsaved}

    def load_state_dict(self, state: dict[str, Any], loaders: Sequence[object]) -> None:
        self._values = state["values"]
        self._unsaved = state["unsaved"]
        self._assigned |= self._values.keys()
        owners = dict(self._owners(loaders)) if self._values else {}
        device = self._trainer.strategy.root_device
        for (key, name), value in self._values.items():
            if key in owners:
                value = _copied(value)
                on_device = map_type(value, Tensor, lambda tensor: tensor.to(device))
                setattr(owners[key], name, on_device if isinstance(owners[key], nn.Module) else value)

    def what_is_lost(self, state: dict[str, Any] | None) -> list[str]:
        """The attributes that could not be saved, and the hooks of which we cannot tell what they set."""
        hooks = hooks_in_use(self._trainer, "on_train_epoch_start")
        if state is None or not hooks:
            return hooks
        unknown = []
        for callback in self._trainer.callbacks:
            hook = callback.on_train_epoch_start
            name = f"{type(callback).__name__}.on_train_epoch_start"
            if name in hooks and _is_of_library(hook) and not hook.__qualname__.startswith(_UNDERSTOOD):
                unknown.append(name)
        return [*unknown, *state["unsaved"]]

    def _attributes(self, loaders: Sequence[object]) -> dict[_Place, object]:
        found: dict[_Place, object] = {}
        for key, owner in self._owners(loaders):
            attributes = {"requires_grad": owner.requires_grad} if isinstance(owner, nn.Parameter) else vars(owner)
            found |= {(key, name): value for name, value in attributes.items() if name != "_current_fx_name"}
        return found

    def _owners(self, loaders: Sequence[object]) -> Iterator[tuple[str, object]]:
        trainer = self._trainer
        module = trainer.lightning_module
        yield "trainer", trainer
        for name, each in module.named_modules(prefix="module"):
            yield plain_name(name), each
        for parameter, name in parameter_names(module).items():
            yield f"module.{name}", parameter
        roots = {each.state_key: each for each in trainer.callbacks}
        roots |= {f"module.{name}": value for name, value in vars(module).items() if not name.startswith("_")}
        roots |= {f"dataset{index}": getattr(each, "dataset", each) for index, each in enumerate(loaders)}
        roots |= {f"collate_fn{index}": getattr(each, "collate_fn", None) for index, each in enumerate(loaders)}
        roots["datamodule"] = trainer.datamodule
        for key, root in roots.items():
            yield from _objects_in(key, root, _DEPTH)


def _objects_in(key: str, value: object, depth: int) -> Iterator[tuple[str, object]]:
    """The value and its attributes, as far as they are objects of the user's."""
    is_code = isinstance(value, type | types.ModuleType | types.FunctionType | types.MethodType)
    if is_code or not hasattr(value, "__dict__") or isinstance(value, Tensor) or _is_of_library(type(value)):
        return
    yield key, value
    if depth:
        for name, inner in vars(value).items():
            if not name.startswith("_"):
                yield from _objects_in(f"{key}.{name}", inner, depth - 1)


def _is_of_library(code: object) -> bool:
    return str(getattr(code, "__module__", "")).partition(".")[0] in _LIBRARIES


def _copied(value: object) -> object:
    return copy.deepcopy(map_type(value, Tensor, Tensor.detach))
