"""The FSDP strategy's arguments, and how it shards a module."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from datetime import timedelta
from typing import Any, Literal, cast

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import enable_wrap
from torch.distributed.tensor import DTensor

from lightning_lockstep.comm.world import DEFAULT_TIMEOUT
from lightning_lockstep.compression import Compressor
from lightning_lockstep.context import Mesh, ParallelContext
from lightning_lockstep.control import Safeguards
from lightning_lockstep.planner.limits import MemoryLimit
from lightning_lockstep.sharding.model import sharded_modules
from lightning_lockstep.sharding.running.unit import unit_of
from lightning_lockstep.sharding.setup.build import shard_with
from lightning_lockstep.sharding.setup.mesh import choose_device, mesh_shape, size_after_forward, with_mesh
from lightning_lockstep.sharding.setup.options import ShardingOptions, check_can_scatter, is_auto
from lightning_lockstep.sharding.setup.precision import AUTOCAST_DTYPES, Precision
from lightning_lockstep.strategies.options import choice, take_common_arguments
from lightning_lockstep.strategies.planning.choosing import Planning, Training
from lightning_lockstep.strategies.run import Run

_ATTRIBUTES = ("sharding_strategy", "mixed_precision", "cpu_offload")
_OF_THE_MODEL = {"sharding_strategy", "device_mesh", "process_group", "reshard_after_forward", "compression"}
_PLANNED = ("reshard_after_forward", "keep_gradients_sharded")
_PARTLY_SHARDED = (
    "sharding_strategy='auto' and memory_limit plan for a whole model, and a part of this one is sharded by wrap(), "
    "shard() or fully_shard. Name the units with auto_wrap_policy instead, or pass a mode and no memory_limit."
)
# These are applied when the whole model is set up.
_OF_THE_ROOT: dict[str, Any] = {
    "auto_wrap_policy": (),
    "activation_checkpointing_policy": None,
    "ignored_modules": None,
    "ignored_states": None,
    "compile_units": False,
}


def init_fsdp(
    self: Any,
    accelerator: Any = None,
    parallel_devices: Any = None,
    cluster_environment: Any = None,
    checkpoint_io: Any = None,
    precision_plugin: Any = None,
    process_group_backend: str | None = None,
    timeout: timedelta | float | str | None = DEFAULT_TIMEOUT,
    cpu_offload: Any = None,
    mixed_precision: Any = None,
    auto_wrap_policy: Any = None,
    activation_checkpointing: Any = None,
    activation_checkpointing_policy: Any = None,
    sharding_strategy: Any = "FULL_SHARD",
    state_dict_type: Literal["full", "sharded"] = "full",
    device_mesh: Any = None,
    *,
    precision: Any = None,
    start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
    memory_limit: int | float | str | None = None,
    ignored_modules: Any = None,
    ignored_states: Any = None,
    param_init_fn: Callable[[nn.Module], None] | None = None,
    sync_module_states: bool = True,
    keep_gradients_sharded: bool | None = None,
    forward_prefetch: bool | None = None,
    backward_prefetch: Any = "BACKWARD_PRE",
    reshard_after_forward: bool | int | str | None = None,
    compile_units: bool | dict[str, Any] = False,
    compression: str | Compressor | None = None,
    weight_compression: str | None = None,
    shared_memory: bool = True,
    async_save: bool = False,
    safeguards: Safeguards | None = None,
    seed_per_rank: bool = False,
    **other_options: Any,
) -> None:
    """docs/options.md describes each argument."""
    arguments = {name: value for name, value in locals().items() if name not in ("self", "other_options")}
    known = set(arguments)
    if (older := arguments.pop("activation_checkpointing")) is not None:  # Lightning's older spelling
        if activation_checkpointing_policy is not None:
            raise ValueError("Pass activation_checkpointing_policy or activation_checkpointing, not both.")
        arguments["activation_checkpointing_policy"] = [older] if isinstance(older, type) else older
    self._assemble(*take_common_arguments(arguments, self.namespace))
    limit = MemoryLimit.parse(arguments.pop("memory_limit"))
    options = ShardingOptions.from_arguments(_with_a_mode(arguments | other_options), known)
    # Lightning's attributes. What they hold when the model is set up counts.
    self.sharding_strategy, self.mixed_precision = options.mode, options.mixed_precision
    if is_auto(sharding_strategy):
        self.sharding_strategy = "auto"
    self.cpu_offload = CPUOffload(bool(cpu_offload)) if isinstance(cpu_offload, bool | None) else cpu_offload
    others = {f.name: getattr(options, f.name) for f in fields(options) if getattr(options, f.name) is not f.default}
    self.kwargs = {"use_orig_params": True} | {name: value for name, value in others.items() if name not in _ATTRIBUTES}
    self._sharding = Sharding(self, Planning(limit), may_offload=cpu_offload is None)
    if options.mode.name in ("FULL_SHARD", "SHARD_GRAD_OP") and not is_auto(sharding_strategy):
        check_can_scatter(self._run.settings.compression, options.mode.name)


def _with_a_mode(arguments: dict[str, Any]) -> dict[str, Any]:
    """Until there is a plan, "auto" stands for the mode that saves the most memory on the given mesh."""
    if not is_auto(arguments["sharding_strategy"]):
        return arguments
    try:
        mode = ShardingOptions(device_mesh=arguments.get("device_mesh")).mode.name
    except ValueError:
        mode = "HYBRID_SHARD"
    return arguments | {"sharding_strategy": mode}


def _set_state_dict_type(strategy: Any, value: str) -> None:
    strategy._run.settings.state_dict_type = choice("state_dict_type", value)


STATE_DICT_TYPE = property(lambda strategy: strategy._run.settings.state_dict_type, _set_state_dict_type)
PLAN = property(lambda strategy: strategy._run.plan and dict(strategy._run.plan["arguments"]))
MIXED_PRECISION_CONFIG = property(lambda strategy: strategy._sharding.mixed_precision_config())


class Sharding:
    def __init__(self, strategy: Any, planning: Planning, may_offload: bool) -> None:
        self._strategy, self._run = strategy, cast(Run, strategy._run)
        self.planning, self._may_offload = planning, may_offload
        self._chosen: dict[str, Any] = {}
        self._is_wrapping = False

    @property
    def options(self) -> ShardingOptions:
        attributes = {name: getattr(self._strategy, name) for name in _ATTRIBUTES}
        return ShardingOptions.from_arguments(_with_a_mode(attributes | self._strategy.kwargs | self._chosen))

    @property
    def plans(self) -> bool:
        return is_auto(self._strategy.sharding_strategy) or self.planning.limit != MemoryLimit()

    def plan(self, training: Training, will_train: bool = True) -> None:
        """Before a whole model is sharded. Every rank calls it."""
        if not self.plans:
            return
        module, self._chosen = training.module, {}
        options, chooses_mode = self.options, is_auto(self._strategy.sharding_strategy)
        if (unit := unit_of(module)) is not None:  # an earlier run has sharded it
            earlier = unit.model.options
            left_open = [name for name in _PLANNED if getattr(options, name) is None]
            left_open += ["sharding_strategy"] * chooses_mode + ["cpu_offload"] * self._may_offload
            self._chosen = {name: getattr(earlier, name) for name in left_open}
            if will_train and self._run.plan is None:  # only recomputation is still open
                policy = earlier.activation_checkpointing_policy or options.activation_checkpointing_policy
                fixed = replace(earlier, activation_checkpointing_policy=policy, ignored_states=None)
                chosen = self.planning.choose(training, self._run, fixed, chooses_mode=False)
                self._chosen |= {name: value for name, value in chosen.items() if name != "sharding_strategy"}
        elif sharded_modules(module):
            raise ValueError(_PARTLY_SHARDED)
        elif will_train:
            if self._may_offload and not options.offloads:
                options = replace(options, cpu_offload=None)
            self._chosen = self.planning.choose(training, self._run, options, chooses_mode)

    @property
    def _precision(self) -> Any:
        return getattr(self._strategy, "precision" if self._strategy.namespace.is_fabric else "precision_plugin")

    def mixed_precision_config(self) -> Any:
        if (given := self._strategy.mixed_precision) is None and self._precision.precision in AUTOCAST_DTYPES:
            return MixedPrecision(AUTOCAST_DTYPES[self._precision.precision], torch.float32)
        return given

    def check(self) -> None:
        """What can be refused before the ranks connect."""
        precision, options, ranks_per_node = self._precision, self.options, self._strategy.num_processes
        if any(cls.__name__ == "FSDPPrecision" for cls in type(precision).__mro__):
            raise ValueError(f"FSDPPrecision serves FSDP1 only. Pass precision={precision.precision!r} in its place.")
        replicas, shards = mesh_shape(options, self._strategy.num_nodes * ranks_per_node, ranks_per_node)
        if replicas == 1 and shards > 1 and not (is_auto(self._strategy.sharding_strategy) and not self._chosen):
            check_can_scatter(self._run.settings.compression, f"{options.mode.name} with one replica")
        size_after_forward(options, torch.arange(replicas * shards, device="cpu").view(-1, shards), ranks_per_node)

    def add_mesh(self) -> Mesh:
        self._run.started = with_mesh(self._run.context, self.options)
        assert self._run.started.mesh is not None
        return self._run.started.mesh

    def wrap(self, module: nn.Module, split_root: bool = False, **overrides: Any) -> nn.Module:
        refuse_fsdp1(module)
        self.check()
        self.add_mesh()
        options, context = ShardingOptions.from_arguments(vars(self.options) | overrides), self._run.context
        context.control.together("choosing a device", lambda: self._check_device(module, context))
        dtypes = Precision.resolve(options.mixed_precision, AUTOCAST_DTYPES.get(self._precision.precision))
        model = shard_with(module, options, context, dtypes, split_root)
        is_2d = any(isinstance(p, DTensor) and p.device_mesh.ndim > 1 for p in module.parameters())
        if is_2d and self._run.settings.compression:
            raise ValueError(
                "compression cannot reach the replicas of a module that fully_shard has put on a 2-D mesh. Give "
                "fully_shard the mesh's last dimension only, or leave the sharding to this strategy."
            )
        model.use(self._run.averager_for(module, self._precision, model.own_averager))
        return module

    @contextlib.contextmanager
    def wrapping(self, prepare: Callable[[nn.Module], nn.Module] = lambda module: module) -> Iterator[None]:
        """Inside, FSDP1's `wrap(module)` shards the module at once, as one unit."""

        def wrap(module: nn.Module, **overrides: Any) -> nn.Module:
            if self.plans:
                raise ValueError(_PARTLY_SHARDED)
            if refused := overrides.keys() & _OF_THE_MODEL:
                raise ValueError(f"wrap() cannot give one module its own {min(refused)}. Pass it to the strategy.")
            if module in sharded_modules(module):
                return module
            with torch.device("cpu"):  # the caller may be building on the meta device
                return self.wrap(prepare(module), **_OF_THE_ROOT | overrides)

        with contextlib.ExitStack() as stack:
            if not self._is_wrapping:  # torch refuses to nest them
                stack.enter_context(enable_wrap(wrapper_cls=wrap))
                stack.callback(setattr, self, "_is_wrapping", False)
                self._is_wrapping = True
            yield

    def _check_device(self, module: nn.Module, context: ParallelContext) -> None:
        device, wanted, rank = context.device, self.options.device_id, context.world.rank
        devices, backend = {parameter.device for parameter in module.parameters()}, str(torch.distributed.get_backend())
        if choose_device(device if wanted is None else wanted, devices, backend, rank) != device:
            raise ValueError(f"device_id={wanted!r}, but rank {rank} runs on {device}. Leave device_id out.")


def refuse_fsdp1(model: nn.Module) -> None:
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        raise ValueError(
            "This strategy shards with FSDP2, and cannot train a FullyShardedDataParallel of your own. Call wrap() or "
            "lockstep.shard in its place, or super()._setup_model in a subclass."
        )


@contextlib.contextmanager
def init_context(empty_init: bool | None, precision_context: Any) -> Iterator[None]:
    """Weights are not made on the device, which may hold a shard of them only."""
    with torch.device("meta") if empty_init else contextlib.nullcontext(), precision_context:
        yield
