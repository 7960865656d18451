"""After `register()`: what happens when a program builds one of Lightning's own strategy classes."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from lightning_lockstep.patches import Patches, SharedPatch, wrap_for_good
from lightning_lockstep.sharding.setup.meta.notes import note_meta_tensors
from lightning_lockstep.strategies.base import BaseStrategy
from lightning_lockstep.strategies.contract import Namespace

_CLASSES = ("DDPStrategy", "FSDPStrategy", "ModelParallelStrategy")
_CALLERS_LEVEL = 4  # of the line that builds the strategy, seen from `_warn`


class LightningClasses:
    """Watches the classes of one namespace. `binding` is our module for it, and `defaults` go by our classes' names."""

    def __init__(self, binding: Any, defaults: Mapping[str, Mapping[str, Any]], replaces: bool) -> None:
        self._binding = binding
        self._namespace: Namespace = binding.DDPStrategy.namespace
        self._defaults = defaults
        self._replaces = replaces

    def install(self, patches: Patches) -> None:
        """Patch each `__init__`, which reaches a library that has imported the class already."""
        for name in _CLASSES:
            cls = self._namespace.find(f"strategies:{name}")
            patches.enter_context(SharedPatch(cls, "__init__", functools.partial(self._init, cls)).in_use())

    def _init(self, cls: type, init: Callable[..., None], strategy: Any, /, *args: Any, **kwargs: Any) -> None:
        if isinstance(strategy, BaseStrategy) or self._lightnings_class(strategy) is not cls:
            init(strategy, *args, **kwargs)  # ours, or a relative such as DeepSpeed's
            return
        positions = list(inspect.signature(init).bind(strategy, *args, **kwargs).arguments)[1:]
        arguments = dict(zip(positions, args, strict=False)) | kwargs
        obstacle = self._obstacle(cls, strategy, arguments)
        if obstacle is not None:
            self._warn(cls, obstacle)
            init(strategy, *args, **kwargs)
        elif cls.__name__ == "ModelParallelStrategy":
            self._replace_model_parallel(strategy, **arguments)
        else:
            self._replace(strategy, cls.__name__, arguments)

    def _lightnings_class(self, strategy: object) -> type:
        return next(cls for cls in type(strategy).__mro__ if cls.__module__.startswith(f"{self._namespace.name}."))

    def _obstacle(self, cls: type, strategy: object, arguments: Mapping[str, Any]) -> str | None:
        """Why the strategy stays Lightning's, and what to do about it. None if it becomes ours."""
        ours = f"{self._namespace.ours}.{'DDPStrategy' if cls.__name__ == 'DDPStrategy' else 'FSDPStrategy'}"
        if type(strategy) is not cls:
            return f"To get ours, derive {type(strategy).__name__} from {ours}."
        if cls.__name__ == "ModelParallelStrategy":
            if not self._namespace.is_fabric:
                return f"To get ours, pass {ours}."
            if arguments.get("tensor_parallel_size") != 1:
                return "Ours can stand in for it only with tensor_parallel_size=1."
        if not self._replaces:
            return "To get ours wherever that class is built, call lockstep.register(replace_classes=True)."
        return None

    def _warn(self, cls: type, advice: str) -> None:
        warnings.warn(
            f"lightning-lockstep is not in use: this builds Lightning's own {cls.__name__}. {advice}",
            stacklevel=_CALLERS_LEVEL,
        )

    def _replace(self, strategy: Any, name: str, arguments: Mapping[str, Any]) -> None:
        strategy.__class__ = getattr(self._binding, name)
        strategy.__init__(**{**self._defaults[name], **arguments})

    def _replace_model_parallel(
        self,
        strategy: Any,
        parallelize_fn: Callable[[nn.Module, DeviceMesh], nn.Module],
        tensor_parallel_size: int,
        data_parallel_size: int | str = "auto",
        save_distributed_checkpoint: bool = True,
        **arguments: Any,
    ) -> None:
        """Our FSDP, with the units that `parallelize_fn` makes."""

        def setup_environment(stock: Callable[[], None]) -> None:
            stock()
            size = strategy._run.context.dims.batch.size
            wanted = strategy.num_nodes if data_parallel_size == "auto" else data_parallel_size
            if wanted != size:
                raise ValueError(f"data_parallel_size is {wanted}, but there are {size} ranks.")
            names = ("data_parallel", "tensor_parallel")
            shape = (size, tensor_parallel_size)
            strategy.device_mesh = init_device_mesh(strategy.root_device.type, shape, mesh_dim_names=names)

        def setup_module(stock: Callable[[nn.Module], nn.Module], module: nn.Module) -> nn.Module:
            note_meta_tensors(module)
            return stock(parallelize_fn(module, strategy.device_mesh))

        arguments["state_dict_type"] = "sharded" if save_distributed_checkpoint else "full"
        self._replace(strategy, "FSDPStrategy", arguments)
        wrap_for_good(strategy, "setup_environment", setup_environment)
        wrap_for_good(strategy, "setup_module", setup_module)
