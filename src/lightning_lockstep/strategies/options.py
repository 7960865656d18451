"""The arguments that all strategies have. They are parsed once, from what people type."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any, TypeVar

from lightning_lockstep.compression import Compressor, make_compressor
from lightning_lockstep.control import Safeguards
from lightning_lockstep.layers.options import checked_defer_logits, checked_size, checked_tensor_parallel_plan
from lightning_lockstep.sharding.setup.options import refuse_unknown
from lightning_lockstep.strategies.contract import Namespace, check_contract

T = TypeVar("T")

STATE_DICT_TYPES = ("full", "sharded")
_START_METHODS = ("popen", "spawn", "fork", "forkserver")
_SWITCH = (True, False)
# torch counts deadlines in nanoseconds, and 64 bits of those last 292 years.
_LONGEST_TIMEOUT = timedelta(days=200 * 365)
_CLOCK = re.compile(r"(?:(?:(\d+)(?:-| days?, ))?(\d+):)?(\d+):(\d+(?:\.\d*)?)")


@dataclass(frozen=True)
class StrategyOptions:
    """What DDP and FSDP have in common, and Lightning's DDP does not keep for us."""

    compression: Compressor | None
    shared_memory: bool
    state_dict_type: str
    async_save: bool
    safeguards: Safeguards
    # Which random numbers are a rank's own: all, none, or with None those that belong to its samples.
    seed_per_rank: bool | None
    # True, False or the head's name. None leaves it to the planner, if there is one.
    defer_logits: bool | str | None = None
    context_parallel_size: int = 1
    tensor_parallel_size: int = 1
    # None stands for the model's own.
    tensor_parallel_plan: Mapping[str, str] | None = None

    @classmethod
    def parse(
        cls,
        *,
        compression: str | Compressor | None,
        shared_memory: object,
        state_dict_type: object,
        async_save: object,
        safeguards: object,
        seed_per_rank: object,
        defer_logits: object,
        context_parallel_size: object,
        tensor_parallel_size: object = None,
        tensor_parallel_plan: object = None,
    ) -> "StrategyOptions":
        checked = _as_safeguards(safeguards)
        if seed_per_rank is None and ("same_random_numbers" in checked.silence or checked == Safeguards.off()):
            seed_per_rank = False
        return cls(
            compression=make_compressor(compression),
            shared_memory=one_of("shared_memory", shared_memory, _SWITCH),
            state_dict_type=one_of("state_dict_type", state_dict_type, STATE_DICT_TYPES),
            async_save=one_of("async_save", async_save, _SWITCH),
            safeguards=checked,
            seed_per_rank=one_of("seed_per_rank", seed_per_rank, (*_SWITCH, None)),
            defer_logits=checked_defer_logits(defer_logits),
            context_parallel_size=checked_size("context_parallel_size", context_parallel_size),
            tensor_parallel_size=checked_size("tensor_parallel_size", tensor_parallel_size),
            tensor_parallel_plan=checked_tensor_parallel_plan(tensor_parallel_plan, tensor_parallel_size),
        )


def arguments_for_lightning(
    namespace: Namespace,
    *,
    precision: object,
    precision_plugin: object,
    timeout: object,
    start_method: object,
    **as_given: object,
) -> dict[str, object]:
    """The arguments of the namespace's own `DDPStrategy`."""
    check_contract(namespace)
    plugins = {"precision": precision, "precision_plugin": precision_plugin}
    name, other = ("precision", "precision_plugin") if namespace.is_fabric else ("precision_plugin", "precision")
    if plugins[other]:
        raise TypeError(f"This strategy takes its precision plugin as {name}=, not as {other}=.")
    return {
        **as_given,
        name: plugins[name],
        "timeout": as_timeout(timeout),
        "start_method": one_of("start_method", start_method, _START_METHODS),
    }


def one_of(name: str, given: object, choices: tuple[T, ...]) -> T:
    value = given.strip().lower() if isinstance(given, str) else given
    if value not in choices:
        raise ValueError(f"{name}={given!r} is unknown. Choose one of {', '.join(map(repr, choices))}.")
    return choices[choices.index(value)]


def as_timeout(given: object) -> timedelta | None:
    timeout = given
    clock = _CLOCK.fullmatch(given.strip()) if isinstance(given, str) else None
    with contextlib.suppress(ValueError, OverflowError):
        if clock:
            days, hours, minutes, seconds = (float(part or 0) for part in clock.groups())
            timeout = timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
        elif isinstance(given, str | int | float) and not isinstance(given, bool):
            timeout = timedelta(seconds=float(given))
    if timeout is None or (isinstance(timeout, timedelta) and timedelta(0) < timeout <= _LONGEST_TIMEOUT):
        return timeout
    raise ValueError(
        f"timeout must be a positive timedelta, a number of seconds or 'H:MM:SS', of at most 200 years, not {given!r}."
    )


def argument_names(init: Callable[..., None]) -> set[str]:
    """Those that a constructor spells out."""
    parameters = inspect.signature(init).parameters.values()
    return {each.name for each in parameters if each.name != "self" and each.kind is not each.VAR_KEYWORD}


def with_positions(init: Callable[..., None], order: str) -> Callable[..., None]:
    """`init`, with the arguments in `order` first and all others by keyword. Fabric orders them in its own way."""
    names = ["self", *order.split()]
    signature = inspect.signature(init)

    @functools.wraps(init)
    def reordered(*args: Any, **kwargs: Any) -> None:
        if len(args) > len(names):
            raise TypeError(f"This strategy takes at most {len(names) - 1} arguments by position. Name the others.")
        init(**dict(zip(names, args, strict=False)), **kwargs)

    parameters = [signature.parameters[name].replace(kind=inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    for name, parameter in signature.parameters.items():
        if name not in names:
            parameters.append(parameter.replace(kind=max(parameter.kind, inspect.Parameter.KEYWORD_ONLY)))
    vars(reordered)["__signature__"] = signature.replace(parameters=parameters)
    return reordered


def _as_safeguards(given: object) -> Safeguards:
    if given is None:
        return Safeguards()
    if isinstance(given, Mapping):
        refuse_unknown(given, [field.name for field in fields(Safeguards)])
        return Safeguards(**given)
    if not isinstance(given, Safeguards):
        raise TypeError(f"safeguards must be a lockstep.Safeguards, such as Safeguards.off(), not {given!r}.")
    return given
