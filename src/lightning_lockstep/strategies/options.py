"""The arguments that all strategies have, as people type them."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any

from lightning_lockstep.compression import Compressor, make_compressor
from lightning_lockstep.control import Safeguards
from lightning_lockstep.sharding.setup.options import refuse_unknown
from lightning_lockstep.strategies.contract import Namespace, check_contract

_LIGHTNINGS = ("accelerator", "parallel_devices", "cluster_environment", "checkpoint_io", "process_group_backend")
_CHOICES: dict[str, tuple[Any, ...]] = {
    "state_dict_type": ("full", "sharded"),
    "start_method": ("popen", "spawn", "fork", "forkserver"),
    "shared_memory": (True, False),
    "async_save": (True, False),
    "seed_per_rank": (True, False),
}
_CLOCK = re.compile(r"(?:(?:(\d+)(?:-| days?, ))?(\d+):)?(\d+):(\d+(?:\.\d*)?)")


@dataclass
class Settings:
    """What DDP and FSDP have in common, and Lightning's DDP does not keep for us."""

    compression: Compressor | None
    shared_memory: bool
    state_dict_type: str
    async_save: bool
    safeguards: Safeguards
    seed_per_rank: bool = False

    def __post_init__(self) -> None:
        for name in ("shared_memory", "state_dict_type", "async_save", "seed_per_rank"):
            setattr(self, name, choice(name, getattr(self, name)))
        if isinstance(given := self.safeguards, Mapping):
            refuse_unknown(given, [field.name for field in fields(Safeguards)])
            self.safeguards = Safeguards(**given)
        elif not isinstance(given, Safeguards | None):
            raise TypeError(f"safeguards must be a lockstep.Safeguards, such as Safeguards.off(), not {given!r}.")
        self.safeguards, self.compression = self.safeguards or Safeguards(), make_compressor(self.compression)


def choice(name: str, given: Any) -> Any:
    value = given.strip().lower() if isinstance(given, str) else given
    if value not in _CHOICES[name]:
        raise ValueError(f"{name}={given!r} is unknown. Choose one of {', '.join(map(repr, _CHOICES[name]))}.")
    return value


def as_timeout(given: Any) -> timedelta | None:
    timeout = given
    if isinstance(given, str) and (clock := _CLOCK.fullmatch(given.strip())):
        days, hours, minutes, seconds = (float(part or 0) for part in clock.groups())
        timeout = timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
    elif isinstance(given, str | int | float) and not isinstance(given, bool):
        with contextlib.suppress(ValueError, OverflowError):
            timeout = timedelta(seconds=float(given))
    if timeout is not None and not (isinstance(timeout, timedelta) and timeout > timedelta(0)):
        raise ValueError(f"timeout must be a positive timedelta, a number of seconds or 'H:MM:SS', not {given!r}.")
    return timeout


def take_common_arguments(arguments: dict[str, Any], namespace: Namespace) -> tuple[Settings, dict[str, Any]]:
    """Takes ours and Lightning's out of a constructor's arguments."""
    check_contract(namespace)
    ours, other = ("precision", "precision_plugin") if namespace.is_fabric else ("precision_plugin", "precision")
    if arguments.pop(other):
        raise TypeError(f"This strategy takes its precision plugin as {ours}=, not as {other}=.")
    lightnings = {name: arguments.pop(name) for name in (*_LIGHTNINGS, ours)}
    lightnings["timeout"] = as_timeout(arguments.pop("timeout"))
    lightnings["start_method"] = choice("start_method", arguments.pop("start_method"))
    return Settings(**{field.name: arguments.pop(field.name) for field in fields(Settings)}), lightnings


def with_positions(init: Callable[..., None], order: str) -> Callable[..., None]:
    """`init`, with the arguments in `order` first and all others by keyword. Fabric orders them in its own way."""
    names, signature = ["self", *order.split()], inspect.signature(init)
    parameters = [signature.parameters[name].replace(kind=inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    rest = [parameter for name, parameter in signature.parameters.items() if name not in names]

    @functools.wraps(init)
    def reordered(*args: Any, **kwargs: Any) -> None:
        if len(args) > len(names):
            raise TypeError(f"This strategy takes at most {len(names) - 1} arguments by position. Name the others.")
        given = dict(zip(names, args, strict=False))
        if hasattr(given.get("precision"), "save_checkpoint"):  # version 0.1.0 had checkpoint_io in its place
            given["checkpoint_io"] = given.pop("precision")
        init(**given, **kwargs)

    parameters += [p.replace(kind=max(p.kind, inspect.Parameter.KEYWORD_ONLY)) for p in rest]
    vars(reordered)["__signature__"] = signature.replace(parameters=parameters)
    return reordered
