"""Runs a model's own initialisers, for the meta tensors whose values were not recorded."""

import inspect
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.sharding.full_params import whole_own_parameters
from lightning_lockstep.sharding.setup.allocation import named_tensors
from lightning_lockstep.sharding.setup.meta.building import is_of_transformers
from lightning_lockstep.sharding.setup.meta.model_code import code_behind, find_uncounted_write, is_named_in

log = logging.getLogger(__name__)

# It gets the modules that lead from the root down to the one to initialise, which is the last.
_Initialiser = Callable[[list[nn.Module]], None]

_BUILDERS = ("__init__", "setup", "configure_model")
_RESETS = ("reset_parameters", "_reset_parameters")
_ADVICE = "Build the model under init_module(empty_init=True), which records such writes, or pass param_init_fn."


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
        # How often the initialisers have written to each parameter, by its layer and its name there.
        self._write_counts: Counter[tuple[nn.Module, str]] = Counter()

    def run_given(self, param_init_fn: Callable[[nn.Module], None]) -> None:
        self._visit(lambda path: param_init_fn(path[-1]) if path[-1] in self._owners else None, [self._root])

    def run_the_models_own(self, meta_writes: Mapping[str, int], speaks: bool) -> None:
        """Initialise in the order in which building does: layers reset themselves, and then `_init_weights` runs.

        `meta_writes` counts the writes to each tensor of which nothing was recorded. It is an error if the program has
        written more than the initialisers repeat.
        """
        root = self._root
        unrecorded = [module for path, module in root.named_modules() if _has_weight_among(meta_writes, path, module)]
        _refuse_uncounted_writes(unrecorded)
        self._visit(_reset, [root])
        has_init_weights = bool(meta_writes) and any(hasattr(type(each), "_init_weights") for each in self._incomplete)
        is_applied = has_init_weights and self._repeat_init_weights(meta_writes)
        if has_init_weights and not is_applied:
            _refuse_untraceable_init_weights(unrecorded)
        if any(hasattr(type(module), "reset_lora_parameters") for module in self._incomplete):
            self._visit(_reset_adapters, [root])
        _refuse_unrepeated(self._surplus_writes(meta_writes))

        if speaks and unrecorded and not (is_applied or hasattr(root, "reset_parameters")):
            log.warning(
                "Weights on the meta device get their layers' default values. Code outside the model's classes that "
                f"wrote to them through .data has no effect. {_ADVICE}"
            )

    def _repeat_init_weights(self, meta_writes: Mapping[str, int]) -> bool:
        """Apply `_init_weights` if the program has, and return whether it has. The layers have reset themselves."""
        classes = _classes_of(self._root.modules())
        if any(map(is_of_transformers, classes)):
            self._visit(_init_weights, [self._root])
            return True
        if any(is_named_in(code_behind(cls, _RESETS), "_init_weights") for cls in classes):
            return True

        # A call in the model's code may stand under a condition, and the program may make one from outside.
        is_in_code = any(is_named_in(code_behind(cls, _BUILDERS), "_init_weights") for cls in classes)
        is_counted = not any(find_uncounted_write(code_behind(cls, ["_init_weights"])) for cls in classes)
        before = self._surplus_writes(meta_writes)
        are_counts_exact = is_counted and min(before.values(), default=-1) >= 0  # copying and tying lose counts
        is_ruled_out = not is_in_code or (are_counts_exact and all(map(_is_torchs, self._owners)))
        if is_ruled_out and max(before.values(), default=0) <= 0:
            return False

        self._visit(_init_weights, [self._root])
        after = self._surplus_writes(meta_writes)
        if (are_counts_exact or not is_in_code) and any(after.values()):
            _refuse_unrepeated(after)
            _refuse_unrepeated(before)
            raise RuntimeError(f"The meta device does not show whether the program has called _init_weights. {_ADVICE}")
        return True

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
            if _is_torchs(layer) and name in meta_writes and ours[id(parameter)]:
                surplus[name] = meta_writes[name] - ours[id(parameter)]
                if "reset_parameters" in vars(layer):  # the program may have called it too
                    surplus[name] = max(0, surplus[name] - ours[id(parameter)])
        return surplus


def _is_torchs(layer: nn.Module) -> bool:
    return torch_compat.original_class(layer).__module__.startswith("torch.nn.")


def _classes_of(modules: Iterable[nn.Module]) -> list[type]:
    return list(dict.fromkeys(map(torch_compat.original_class, modules)))


def _has_weight_among(names: Mapping[str, int], path: str, module: nn.Module) -> bool:
    return any(name in names for name, _ in module.named_parameters(path))


def _write_counts(module: nn.Module) -> Counter[tuple[nn.Module, str]]:
    counts: Counter[tuple[nn.Module, str]] = Counter()
    for layer in module.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            counts[layer, name] = torch_compat.write_count(parameter)
    return counts


def _refuse_unrepeated(surplus: Mapping[str, int]) -> None:
    names = [name for name, count in surplus.items() if count > 0]
    if names:
        raise RuntimeError(
            f"The program wrote to {names[0]} on the meta device, where the values are lost, and no initialiser "
            f"repeats that. {_ADVICE}"
        )


def _refuse_uncounted_writes(modules: list[nn.Module]) -> None:
    """Stop if the code that built the modules has a write that neither the counts show nor an initialiser repeats."""
    for cls in _classes_of(modules):
        repeated = set(code_behind(cls, [*_RESETS, "_init_weights"]))
        line = find_uncounted_write(code for code in code_behind(cls, _BUILDERS) if code not in repeated)
        if line is not None:
            raise RuntimeError(
                f"What {line} writes on the meta device is lost, and no initialiser repeats it. {_ADVICE}"
            )


def _refuse_untraceable_init_weights(modules: list[nn.Module]) -> None:
    """Stop if nothing tells whether the program has applied an `_init_weights` from outside the model."""
    for cls in _classes_of(modules):
        repeated = set(code_behind(cls, _RESETS))
        line = find_uncounted_write(code for code in code_behind(cls, ["_init_weights"]) if code not in repeated)
        if line is not None:
            raise RuntimeError(
                f"The meta device does not show whether the program has called {cls.__name__}._init_weights, because "
                f"what {line} writes leaves no trace there. {_ADVICE}"
            )


def _reset(path: list[nn.Module]) -> None:
    module = path[-1]
    for name in _RESETS:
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
