"""Runs a model's own initialisers, for the meta tensors whose values were not recorded."""

import inspect
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.sharding.full_params import whole_own_parameters
from lightning_lockstep.sharding.setup.replacements import named_tensors

log = logging.getLogger(__name__)

# It gets the modules that lead from the root down to the one to initialise, which is the last.
_Initialiser = Callable[[list[nn.Module]], None]


class Initialisers:
    """Visits the modules that contain one of the `missing` tensors, with one unit whole at a time."""

    def __init__(self, root: nn.Module, missing: Mapping[str, Tensor]) -> None:
        ids = set(map(id, missing.values()))

        def is_any_missing(tensors: Iterable[Tensor]) -> bool:
            return any(id(tensor) in ids for tensor in tensors)

        self._root = root
        self._incomplete = {module for module in root.modules() if is_any_missing(named_tensors(module).values())}
        self._owners = {
            module for module in self._incomplete if is_any_missing([*module.parameters(False), *module.buffers(False)])
        }
        self._is_any_weight_missing = is_any_missing(root.parameters())
        # How often the initialisers have written to each parameter, by its layer and its name there.
        self._write_counts: Counter[tuple[nn.Module, str]] = Counter()

    def run_given(self, param_init_fn: Callable[[nn.Module], None]) -> None:
        self._visit(lambda path: param_init_fn(path[-1]) if path[-1] in self._owners else None, [self._root])

    def run_the_models_own(self, meta_writes: Mapping[str, int], speaks: bool) -> list[str]:
        """Initialise in the order in which building does: layers reset themselves, and then `_init_weights` runs.

        `meta_writes` counts the writes to each tensor on the meta device. The names of those that have had writes
        which no initialiser accounts for are returned.
        """
        root = self._root
        self._visit(_reset, [root])
        has_init_weights = any(hasattr(type(module), "_init_weights") for module in self._incomplete)
        is_called = has_init_weights and any(map(_calls_init_weights, {type(each) for each in root.modules()}))
        if is_called:
            self._visit(_init_weights, [root])
        if any(hasattr(type(module), "reset_lora_parameters") for module in self._incomplete):
            self._visit(_reset_adapters, [root])

        surplus = self._surplus_writes(meta_writes)
        unexplained = [name for name, count in surplus.items() if count > 0]
        if unexplained and has_init_weights and not is_called:
            # The program may have applied it from outside the model. Then it accounts for exactly those writes.
            self._visit(_init_weights, [root])
            return unexplained if any(self._surplus_writes(meta_writes).values()) else []
        is_in_doubt = self._is_any_weight_missing and not (is_called or hasattr(root, "reset_parameters"))
        if speaks and is_in_doubt and not unexplained:
            log.warning(
                "Weights on the meta device get their layers' default values, and what __init__ writes through .data "
                "does not reach them. Build the model under init_module(empty_init=True), which records it."
            )
        return unexplained

    def _visit(self, initialiser: _Initialiser, path: list[nn.Module]) -> None:
        module = path[-1]
        if module not in self._incomplete:
            return
        with whole_own_parameters(module), torch.no_grad():
            for child in module.children():
                self._visit(initialiser, [*path, child])
            before = _write_counts(module)
            initialiser(path)
            self._write_counts.update(_write_counts(module) - before)

    def _surplus_writes(self, meta_writes: Mapping[str, int]) -> dict[str, int]:
        """By how many the writes on the meta device exceed ours, for the parameters of torch's own layers.

        Only those layers are known to reset themselves exactly once as they are built.
        """
        ours: Counter[int] = Counter()  # a tied parameter is written through each of its layers
        for (layer, name), count in self._write_counts.items():
            ours[id(getattr(layer, name, None))] += count
        surplus = {}
        for name, parameter in self._root.named_parameters():
            layer = self._root.get_submodule(name.rpartition(".")[0])
            is_torchs = torch_compat.original_class(layer).__module__.startswith("torch.nn.")
            if is_torchs and name in meta_writes and ours[id(parameter)]:
                surplus[name] = meta_writes[name] - ours[id(parameter)]
        return surplus


def _write_counts(module: nn.Module) -> Counter[tuple[nn.Module, str]]:
    counts: Counter[tuple[nn.Module, str]] = Counter()
    for layer in module.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            counts[layer, name] = torch_compat.write_count(parameter)
    return counts


def _calls_init_weights(cls: type) -> bool:
    """Whether any other method of the class names `_init_weights`, as `self.apply(self._init_weights)` does."""

    def names_it(code: CodeType) -> bool:
        inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
        return "_init_weights" in code.co_names or any(map(names_it, inner))

    members = (member for base in cls.__mro__ for name, member in vars(base).items() if name != "_init_weights")
    functions = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return any(names_it(function.__code__) for function in functions if inspect.isfunction(function))


def _reset(path: list[nn.Module]) -> None:
    module = path[-1]
    for name in ("reset_parameters", "_reset_parameters"):
        if name in vars(module) or hasattr(type(module), name):
            getattr(module, name)()
            return


def _init_weights(path: list[nn.Module]) -> None:
    """Apply the nearest `_init_weights` around a module to it, as Hugging Face and many others do."""
    module = path[-1]
    owner = next((outer for outer in reversed(path) if hasattr(type(outer), "_init_weights")), None)
    method = getattr(owner, "_init_weights", None)
    if method is None:
        return
    if inspect.signature(method).parameters:
        method(module)
    elif owner is module:
        method()


def _reset_adapters(path: list[nn.Module]) -> None:
    """Make a LoRA layer of PEFT's start as no change at all, which its own layers' defaults would not be."""
    module: Any = path[-1]
    if not hasattr(type(module), "reset_lora_parameters"):
        return
    configs: Any = next((outer.peft_config for outer in path if hasattr(outer, "peft_config")), {})
    for adapter in (*module.lora_A, *module.lora_embedding_A):
        method = getattr(configs.get(adapter), "init_lora_weights", True)
        if method not in (True, False, "gaussian"):
            raise ValueError(f"init_lora_weights={method!r} needs the real weights. Build this model on CPU.")
        module.reset_lora_parameters(adapter, method)
