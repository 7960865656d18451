"""Runs a model's own initialisers, for the meta tensors whose values were not recorded."""

import contextlib
import inspect
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.patches import Patches
from lightning_lockstep.sharding.full_params import whole_own_parameters
from lightning_lockstep.sharding.setup.allocation import named_tensors
from lightning_lockstep.sharding.setup.meta.building import is_of_transformers

log = logging.getLogger(__name__)

# It gets the modules that lead from the root down to the one to initialise, which is the last.
_Initialiser = Callable[[list[nn.Module]], None]

_RESETS = ("reset_parameters", "_reset_parameters")
_ADVICE = "Build the model under init_module(empty_init=True), which records such writes, or pass param_init_fn."
_UNREPEATED = (
    "The program wrote to {} on the meta device, where the values are lost, and no initialiser repeats that. " + _ADVICE
)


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

    def run_the_models_own(self, meta_writes: Mapping[str, int], has_record: bool, speaks: bool) -> dict[str, str]:
        """Initialise in the order in which building does: layers reset themselves, and then `_init_weights` runs.

        `meta_writes` counts the writes to each tensor of which nothing was recorded. `has_record` says that the rest
        of the model was recorded. It returns an error for each parameter whose values may not be the program's.
        """
        root = self._root
        weights = [name for name, _ in root.named_parameters() if name in meta_writes]
        added = [name for name in weights if has_record and _has_only_torchs_reset(root, name)]
        if added:
            raise RuntimeError(
                f"{added[0]} was made on the meta device outside init_module(empty_init=True), so what the program "
                "wrote to it is lost. Make its layer inside such a block, or on CPU."
            )
        with Patches() as patches:
            calls: list[nn.Module] = []
            for module in filter(_has_init_weights, self._incomplete):
                patches.set(module, "_init_weights", _noting_calls(module, calls))
            self._visit(_reset, [root])
        is_guess = False
        if meta_writes and any(map(is_of_transformers, map(type, root.modules()))):
            self._visit(_init_weights, [root])
        elif meta_writes and not calls and any(map(_has_init_weights, self._incomplete)):
            was_applied = self._was_init_weights_applied(self._surplus_writes(meta_writes))
            is_guess = was_applied is None
            if was_applied is not False:
                self._visit(_init_weights, [root])
        if any(hasattr(type(module), "reset_lora_parameters") for module in self._incomplete):
            self._visit(_reset_adapters, [root])

        if speaks and weights and not has_record:
            guess = " Nothing shows whether the program has called _init_weights, so it is called." if is_guess else ""
            log.warning(
                "Weights on a bare meta device get their values from reset_parameters() and _init_weights(). Other "
                f"writes through .data, or by trunc_normal_ or orthogonal_, have no effect.{guess} {_ADVICE}"
            )
        surplus = self._surplus_writes(meta_writes)
        return {name: _UNREPEATED.format(name) for name, count in surplus.items() if count > 0}

    def _was_init_weights_applied(self, surplus: Mapping[str, int]) -> bool | None:
        """Whether the `surplus` writes include all that it makes. None if it would have left no trace."""
        uses = Counter(id(parameter) for _, parameter in self._root.named_parameters(remove_duplicate=False))
        with _on_meta_device(self._root) as stand_ins, torch.no_grad():
            self._try_init_weights([self._root])
        parameters = dict(self._root.named_parameters())
        traces = {name: torch_compat.write_count(stand_ins[id(parameters[name])]) for name in surplus}
        # Copying and tying lose counts.
        telling = [name for name in surplus if traces[name] and surplus[name] >= 0 and uses[id(parameters[name])] == 1]
        return all(surplus[name] >= traces[name] for name in telling) if telling else None

    def _try_init_weights(self, path: list[nn.Module]) -> None:
        for child in path[-1].children():
            self._try_init_weights([*path, child])
        _init_weights(path)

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


def _has_init_weights(module: nn.Module) -> bool:
    return hasattr(type(module), "_init_weights")


def _noting_calls(module: nn.Module, calls: list[nn.Module]) -> Callable[..., Any]:
    """The module's `_init_weights`, which also adds the module to `calls`."""
    method = getattr(module, "_init_weights")  # noqa: B009

    def call(*args: Any, **kwargs: Any) -> Any:
        calls.append(module)
        return method(*args, **kwargs)

    return call


def _has_only_torchs_reset(root: nn.Module, name: str) -> bool:
    """Whether no module around the parameter has a method of the user's, or of PEFT's, to initialise it."""
    path = [root]
    for part in name.split(".")[:-1]:
        path.append(path[-1].get_submodule(part))
    for module in path:
        has_own = not _is_torchs(module) and any(hasattr(module, each) for each in (*_RESETS, "reset_lora_parameters"))
        if has_own or "reset_parameters" in vars(module):
            return False
    return _is_torchs(path[-1])


@contextlib.contextmanager
def _on_meta_device(root: nn.Module) -> Iterator[dict[int, nn.Parameter]]:
    """Inside, new meta tensors take the places of the model's. It yields the parameters' stand-ins, by the ids."""
    stand_ins: dict[int, nn.Parameter] = {}
    with Patches() as patches, torch.device("meta"):
        for layer in root.modules():
            for name, parameter in list(torch_compat.own_parameters(layer).items()):
                if parameter is not None:
                    new = nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype), parameter.requires_grad)
                    patches.callback(torch_compat.set_parameter, layer, name, parameter)
                    torch_compat.set_parameter(layer, name, stand_ins.setdefault(id(parameter), new))
            for name, buffer in list(layer.named_buffers(recurse=False, remove_duplicate=False)):
                patches.callback(setattr, layer, name, buffer)
                setattr(layer, name, torch.empty(buffer.shape, dtype=buffer.dtype))
        yield stand_ins


def _write_counts(module: nn.Module) -> Counter[tuple[nn.Module, str]]:
    counts: Counter[tuple[nn.Module, str]] = Counter()
    for layer in module.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            counts[layer, name] = torch_compat.write_count(parameter)
    return counts


def _reset(path: list[nn.Module]) -> None:
    module = path[-1]
    for name in _RESETS:
        if name in vars(module) or hasattr(type(module), name):
            getattr(module, name)()
            return


def _init_weights(path: list[nn.Module]) -> None:
    """Apply the nearest `_init_weights` around a module to it, as Hugging Face and many others do."""
    module = path[-1]
    owner = next(filter(_has_init_weights, reversed(path)), None)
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
