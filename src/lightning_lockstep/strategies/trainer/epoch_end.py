"""What a training epoch has collected for its end, for a run that resumes before that end.

That is the sums of `self.log(on_epoch=True)`, the states of torchmetrics, and the attributes that an
`on_train_epoch_end` hook names, such as a list of the steps' outputs.
"""

import contextlib
import inspect
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_lockstep.checkpoint.state.own_values import is_plain
from lightning_lockstep.dims import Ranks
from lightning_lockstep.patches import Patches
from lightning_lockstep.strategies.trainer.fit_loop import FitLoop
from lightning_lockstep.strategies.trainer.steps import hooks_in_use
from lightning_lockstep.trees import Keys, dotted, map_type

_HOOK = "on_train_epoch_end"
_MODULE = "module"
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": torch.add,
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


class EpochTotals:
    def __init__(self, trainer: Any, loop: FitLoop) -> None:
        self._trainer = trainer
        self._loop = loop
        # Each list's length and each number's value, at the start of the pass.
        self._at_start: dict[Keys, object] = {}
        # These three are from before the save, and are added when the epoch ends.
        self._everyones_logs: dict[str, dict[str, Any]] = {}
        self._earlier_logs: dict[str, dict[str, Any]] = {}
        self._earlier_items: dict[Keys, list[Any]] = {}
        self._called: set[str] = set()  # the owners whose hook has begun, at this end of an epoch
        self._users: dict[str, Any] | None = None  # what `_hooks` gave before the hooks were wrapped

    def begin_epoch(self) -> None:
        self._called = set()
        self._at_start = {}
        for keys, holder, name in self._places(self._hooks()):
            value = holder[name]
            self._at_start[keys] = len(value) if isinstance(value, list) else value

    def remaining_hooks(self) -> list[str]:
        """The owners of the user's hooks that have not been called for this epoch."""
        return [key for key in self._hooks() if key not in self._called]

    def state_dict(self) -> dict[str, Any]:
        hooks = {key: owner for key, owner in self._hooks().items() if key not in self._called}
        logs = merged_logs([self._earlier_logs, self._loop.epoch_logs()])
        state: dict[str, Any] = {"logs": logs, "items": {}, "numbers": {}, "metrics": {}, "unsaved": []}

        def keep(kind: str, key: str | Keys, value: object) -> None:
            if is_plain(value):
                state[kind][key] = value
            else:
                state["unsaved"].append(key if isinstance(key, str) else dotted(key))

        for keys, holder, name in self._places(hooks):
            value = holder[name]
            before = self._at_start.get(keys)
            if isinstance(value, list):
                start = before if isinstance(before, int) and before <= len(value) else 0
                if items := [*self._earlier_items.get(keys, ()), *value[start:]]:
                    keep("items", keys, items)
            elif isinstance(value, Tensor) or value is not before:  # a tensor may have been added to in place
                keep("numbers", keys, value)
        wanted = {log["metric"] for log in logs.values()}.union(*map(_names_in_hook, hooks.values()))
        for name, metric in self._trainer.lightning_module.named_modules():
            is_wanted = name in wanted or name.partition(".")[0] in wanted
            if isinstance(metric, Metric) and is_wanted and metric.update_count:
                keep("metrics", name, {"states": dict(metric.metric_state), "updates": metric.update_count})
        return state

    def load_state_dicts(
        self, states: Sequence[dict[str, Any]], ranks: Ranks, remaining: Collection[str] | None
    ) -> None:
        """Takes each saving rank's state. `remaining` are the hooks still to call, if the epoch's end had begun."""
        self.begin_epoch()
        if remaining is not None:
            self._called = set(self._owners()) - set(remaining)
        device = self._trainer.strategy.root_device
        # With more ranks than before, some have no totals to take over. Their hooks still need something to sum up.
        inherited = map_type(list(states[ranks.rank :: ranks.size]), Tensor, lambda tensor: tensor.to(device))
        some = inherited or map_type([states[ranks.rank % len(states)]], Tensor, lambda tensor: tensor.to(device))
        everyones = merged_logs([state["logs"] for state in states])
        self._everyones_logs = map_type(everyones, Tensor, lambda tensor: tensor.to(device))
        if len(states) == ranks.size:
            self._earlier_logs = inherited[0]["logs"]
        else:
            self._earlier_logs = {key: _one_share(log, ranks.size) for key, log in self._everyones_logs.items()}
        for keys, value in some[0]["numbers"].items():
            if (holder := self._holder(keys)) is not None:
                holder[keys[-1]] = value
        self._earlier_items = {}
        for state in some:
            for keys, items in state["items"].items():
                if not (self._holder(keys) or {}).get(keys[-1]):  # or the user's own code has restored it
                    self._earlier_items.setdefault(keys, []).extend(items)
        for name, metric in self._trainer.lightning_module.named_modules():
            saved = [state["metrics"][name] for state in inherited if name in state["metrics"]]
            if isinstance(metric, Metric) and saved:
                _load_metric(metric, saved)

    @contextlib.contextmanager
    def ending_epoch(self) -> Iterator[None]:
        """Inside, the epoch's totals are whole, and no hook is called that has been called before the save."""
        self._complete_logs()
        items, self._earlier_items = self._earlier_items, {}
        with Patches() as patches:
            for keys, earlier in items.items():
                if (holder := self._holder(keys)) is not None:
                    patches.enter_context(_lending(holder.setdefault(keys[-1], []), earlier))
            users = self._users = self._hooks()
            patches.callback(setattr, self, "_users", None)
            # Lightning calls the module's hook after the callbacks', except for those that monitor a value.
            monitors = (*self._trainer.checkpoint_callbacks, *self._trainer.early_stopping_callbacks)
            for key, owner in self._owners().items():
                if key in self._called:
                    patches.set(owner, _HOOK, lambda *_: None)
                elif key in users and key != _MODULE:
                    is_before_module = _MODULE not in self._called and owner not in monitors
                    patches.wrap(owner, _HOOK, self._call_hook, key, is_before_module)
            self._called.add(_MODULE)
            yield

    def _complete_logs(self) -> None:
        own, self._earlier_logs = self._earlier_logs, {}
        everyones, self._everyones_logs = self._everyones_logs, {}
        now = self._loop.epoch_logs() if everyones else {}
        for key in sorted(everyones):
            if key in now:
                self._loop.set_epoch_log(key, merged_logs([own, {key: now[key]}])[key])
            else:
                self._loop.add_epoch_log(key, everyones[key])

    def _call_hook(self, key: str, is_before_module: bool, hook: Callable[..., None], *args: object) -> None:
        """The module is not wrapped, because a callback may copy it. Its hook counts as called outside of these."""
        self._called.add(key)
        if is_before_module:
            self._called.discard(_MODULE)
        hook(*args)
        self._called.add(_MODULE)

    def _owners(self) -> dict[str, Any]:
        owners = {_MODULE: self._trainer.lightning_module}
        for callback in self._trainer.callbacks:
            key = callback.state_key
            while key in owners:
                key += "'"
            owners[key] = callback
        return owners

    def _hooks(self) -> dict[str, Any]:
        """The owners whose hook may affect training."""
        if self._users is not None:
            return self._users
        in_use = hooks_in_use(self._trainer, _HOOK)
        return {key: owner for key, owner in self._owners().items() if f"{type(owner).__name__}.{_HOOK}" in in_use}

    def _places(self, hooks: Mapping[str, Any]) -> Iterator[tuple[Keys, dict[Any, Any], Any]]:
        """The lists and numbers that these owners' hooks name, each with the dict that holds it and its key there."""
        for key, owner in hooks.items():
            names = _names_in_hook(owner)
            for holder_key, holder in {key: owner, _MODULE: self._trainer.lightning_module}.items():
                for name in sorted(names & vars(holder).keys()):
                    value = vars(holder)[name]
                    if isinstance(value, dict):
                        inner = (each for each in value if isinstance(each, str | int) and _is_total(value[each]))
                        yield from (((holder_key, name, each), value, each) for each in inner)
                    elif _is_total(value):
                        yield (holder_key, name), vars(holder), name

    def _holder(self, keys: Keys) -> dict[Any, Any] | None:
        owner = self._owners().get(keys[0])
        if owner is None:
            return None
        holder = vars(owner) if len(keys) == 2 else vars(owner).get(keys[1])
        return holder if isinstance(holder, dict) else None


def merged_logs(parts: Sequence[Mapping[str, dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """Add up what `FitLoop.epoch_logs` gave for parts of an epoch."""
    merged: dict[str, dict[str, Any]] = {}
    for part in parts:
        for key, log in part.items():
            before = merged.get(key)
            if before is not None and log["value"] is not None:
                value = _COMBINE[log["reduction"]](log["value"], before["value"].to(log["value"].device))
                weight = None if log["weight"] is None else log["weight"] + before["weight"].to(log["weight"].device)
                log = log | {"value": value, "weight": weight}
            merged[key] = log
    return merged


def _one_share(log: dict[str, Any], ranks: int) -> dict[str, Any]:
    """What each of the ranks takes of a total."""
    parts = ranks if log["reduction"] in ("mean", "sum") else 1
    return log | {name: log[name] / parts for name in ("value", "weight") if log[name] is not None}


def _load_metric(metric: Metric, saved: Sequence[dict[str, Any]]) -> None:
    for name, value in saved[0]["states"].items():
        setattr(metric, name, value)
    metric._update_count = saved[0]["updates"]
    for other in saved[1:]:
        metric._reduce_states(other["states"])
        metric._update_count += other["updates"]


@contextlib.contextmanager
def _lending(items: list[Any], earlier: list[Any]) -> Iterator[None]:
    """Put the earlier items first. If no hook clears the list, it is no epoch's list, so they are taken out again."""
    items[:0] = earlier
    yield
    if len(items) >= len(earlier) and all(one is other for one, other in zip(items, earlier, strict=False)):
        del items[: len(earlier)]


def _is_total(value: object) -> bool:
    return type(value) in (list, int, float, Tensor)


def _names_in_hook(owner: object) -> set[str]:
    """The attribute names in the code of the owner's hook, and of the user's methods that it calls."""
    kind = type(owner)
    names: set[str] = set()
    waiting = _code_of(kind, _HOOK)
    while waiting:
        code = waiting.pop()
        waiting += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        for name in set(code.co_names) - names:
            names.add(name)
            waiting += _code_of(kind, name)
    return names


def _code_of(kind: type, name: str) -> list[types.CodeType]:
    """The code of a method in all the user's classes that define it."""
    libraries = ("torch", "lightning", "pytorch_lightning")
    bases = (base for base in kind.__mro__ if base.__module__.partition(".")[0] not in libraries)
    methods = [vars(base)[name] for base in bases if inspect.isfunction(vars(base).get(name))]
    return [code for method in methods if (code := getattr(inspect.unwrap(method), "__code__", None))]
