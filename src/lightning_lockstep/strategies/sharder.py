"""Plans and shards the modules of an FSDP strategy."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import enable_wrap

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.dims import grid_of, partition_along
from lightning_lockstep.layers.options import check_divides_ranks
from lightning_lockstep.layout import TensorLayout
from lightning_lockstep.planner.limits import MemoryLimit
from lightning_lockstep.sharding.model import sharded_modules
from lightning_lockstep.sharding.running.unit import unit_of
from lightning_lockstep.sharding.setup.build import shard_with
from lightning_lockstep.sharding.setup.experts import check_has_resident_experts
from lightning_lockstep.sharding.setup.mesh import choose_device, shape_of_mesh, size_after_forward, with_shards
from lightning_lockstep.sharding.setup.meta.building import building_on_meta
from lightning_lockstep.sharding.setup.options import ShardingOptions, check_can_scatter, is_auto
from lightning_lockstep.sharding.setup.precision import AUTOCAST_DTYPES, Precision
from lightning_lockstep.strategies.layers import shard_split
from lightning_lockstep.strategies.planning.choosing import Planning, PrecisionPlugin, Training

if TYPE_CHECKING:
    from lightning_lockstep.strategies.fsdp import ShardedStrategy

# The options that Lightning keeps in attributes of their own. The others are in `kwargs`.
ATTRIBUTES = ("sharding_strategy", "mixed_precision", "cpu_offload")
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


def parse_sharding(arguments: dict[str, Any], also_known: Collection[str] = ()) -> ShardingOptions:
    """Until there is a plan, "auto" stands for the mode that saves the most memory on the given mesh."""
    if is_auto(arguments["sharding_strategy"]):
        try:
            mode = ShardingOptions(device_mesh=arguments.get("device_mesh")).mode.name
        except ValueError:
            mode = "HYBRID_SHARD"
        arguments = arguments | {"sharding_strategy": mode}
    return ShardingOptions.from_arguments(arguments, also_known)


class Sharder:
    def __init__(self, strategy: "ShardedStrategy", planning: Planning, may_offload: bool) -> None:
        self._strategy = strategy
        self._run = strategy._run
        self.planning = planning
        self._may_offload = may_offload
        self._chosen: dict[str, Any] = {}  # by the planner
        self._is_wrapping = False

    def read_options(self) -> ShardingOptions:
        """The options as they are now. Each set-up reads them once, as a subclass or the planner may change them."""
        attributes = {name: getattr(self._strategy, name) for name in ATTRIBUTES}
        return parse_sharding(attributes | self._strategy.kwargs | self._chosen)

    @property
    def plans(self) -> bool:
        return is_auto(self._strategy.sharding_strategy) or self.planning.limit != MemoryLimit()

    def plan(self, training: Training, will_train: bool = True) -> None:
        """Let the planner choose the options that are open, before a whole model is sharded. Every rank calls it."""
        if not self.plans:
            return
        module = training.module
        self._run.plan = self.planning.plan_of(module)  # another model's must not defer this one's logits
        self._chosen = {}
        options = self.read_options()
        chooses_mode = is_auto(self._strategy.sharding_strategy)
        unit = unit_of(module)
        if unit is not None:  # an earlier run has sharded it
            earlier = unit.model.options
            left_open = [name for name in _PLANNED if getattr(options, name) is None]
            if chooses_mode:
                left_open.append("sharding_strategy")
            if self._may_offload:
                left_open.append("cpu_offload")
            self._chosen = {name: getattr(earlier, name) for name in left_open}
            if will_train and self._run.plan is None:  # only recomputation and deferring are still open
                policy = earlier.activation_checkpointing_policy or options.activation_checkpointing_policy
                fixed = replace(earlier, activation_checkpointing_policy=policy, ignored_states=None)
                chosen = self._choose(training, fixed, chooses_mode=False)
                self._chosen |= {name: value for name, value in chosen.items() if name != "sharding_strategy"}
        elif sharded_modules(module):
            raise ValueError(_PARTLY_SHARDED)
        elif will_train:
            if self._may_offload and not options.offloads:
                options = replace(options, cpu_offload=None)
            self._chosen = self._choose(training, options, chooses_mode)

    def _choose(self, training: Training, options: ShardingOptions, chooses_mode: bool) -> dict[str, Any]:
        """Make a plan, and return its options of sharding. The run applies the others."""
        chosen = self.planning.choose(training, self._run, options, chooses_mode)
        return {field.name: chosen[field.name] for field in fields(ShardingOptions) if field.name in chosen}

    @property
    def _precision(self) -> PrecisionPlugin:
        name = "precision" if self._strategy.namespace.is_fabric else "precision_plugin"
        return cast(PrecisionPlugin, getattr(self._strategy, name))

    def mixed_precision_config(self) -> object:
        given = self._strategy.mixed_precision
        if given is None and self._precision.precision in AUTOCAST_DTYPES:
            return MixedPrecision(AUTOCAST_DTYPES[self._precision.precision], torch.float32)
        return given

    def check(self, options: ShardingOptions) -> None:
        """Refuse what can be refused before the ranks connect."""
        strategy = self._strategy
        precision = self._precision
        if any(cls.__name__ == "FSDPPrecision" for cls in type(precision).__mro__):
            raise ValueError(f"FSDPPrecision serves FSDP1 only. Pass precision={precision.precision!r} in its place.")
        assert strategy.cluster_environment is not None
        ranks = strategy.cluster_environment.world_size()
        ranks_per_layer = self._run.options.tensor_parallel_size
        check_divides_ranks(ranks, tensor_parallel_size=ranks_per_layer)
        shape = shape_of_mesh(options, ranks, strategy.num_processes, ranks_per_layer)
        awaits_plan = is_auto(strategy.sharding_strategy) and not self._chosen
        if shape.replicate == 1 and shape.shard > 1 and not awaits_plan:
            check_can_scatter(self._run.options.compression, f"{options.mode.name} with one replica")
        size_after_forward(
            options, torch.tensor(partition_along(grid_of(shape), [1]), device="cpu"), strategy.num_processes
        )

    def divide_ranks(self, options: ShardingOptions) -> None:
        """Give the run the replicas and shards that the options ask for. Every rank calls it."""
        self._run.started = with_shards(self._run.context, options)

    def wrap(self, module: nn.Module, split_root: bool = False, **overrides: Any) -> nn.Module:
        refuse_fsdp1(module)
        options = self.read_options()
        self.check(options)
        self.divide_ranks(options)
        context = self._run.context
        if overrides:
            options = ShardingOptions.from_arguments(vars(options) | overrides)
        context.control.together("choosing a device", lambda: _check_device(module, options, context))
        dtypes = Precision.resolve(options.mixed_precision, AUTOCAST_DTYPES.get(self._precision.precision))
        shard = partial(shard_with, module, options, context, dtypes, split_root)
        # `wrap()` inside the model's construction gives overrides, and shards only a part of it.
        model = shard() if overrides else shard_split(self._run, module, shard)
        if options.expert_parallel:
            # Fabric may set up other models, and `wrap()` is given a model's parts.
            with self._run.unserved.putting_off(
                "expert_parallel", self._strategy.namespace.is_fabric or bool(overrides)
            ):
                check_has_resident_experts(module)
                self._run.unserved.note("expert_parallel", None)
        is_2d = any(len(TensorLayout.of(p).within_slice.placements) > 1 for p in module.parameters())
        if is_2d and self._run.options.compression:
            raise ValueError(
                "compression cannot reach the replicas of a module that fully_shard has put on a 2-D mesh. Give "
                "fully_shard the mesh's last dimension only, or leave the sharding to this strategy."
            )
        model.use(self._run.averager_for(module, self._precision, model.own_averager))
        return module

    @contextlib.contextmanager
    def building(self, empty_init: bool | None, precision: contextlib.AbstractContextManager[object]) -> Iterator[None]:
        """Build weights on the meta device or on the CPU. The rank's own device may have room for a shard only."""
        with building_on_meta(self._device_to_record_for()) if empty_init else contextlib.nullcontext(), precision:
            yield

    def _device_to_record_for(self) -> torch.device:
        """A process that is yet to fork or spawn the ranks must not touch an accelerator."""
        is_a_rank = self._run.started is not None or self._strategy._start_method == "popen"
        return self._strategy.root_device if is_a_rank else torch.device("cpu")

    @contextlib.contextmanager
    def wrapping(self, prepare: Callable[[nn.Module], nn.Module] = lambda module: module) -> Iterator[None]:
        """Inside, FSDP1's `wrap(module)` shards the module at once, as one unit."""

        def wrap(module: nn.Module, **overrides: Any) -> nn.Module:
            if self.plans:
                raise ValueError(_PARTLY_SHARDED)
            refused = overrides.keys() & _OF_THE_MODEL
            if refused:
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


def _check_device(module: nn.Module, options: ShardingOptions, context: ParallelContext) -> None:
    device = context.device
    wanted = options.device_id
    rank = context.dims.model.rank
    devices = {parameter.device for parameter in module.parameters()}
    backend = str(torch.distributed.get_backend())
    if choose_device(device if wanted is None else wanted, devices, backend, rank) != device:
        raise ValueError(f"device_id={wanted!r}, but rank {rank} runs on {device}. Leave device_id out.")


def refuse_fsdp1(model: nn.Module) -> None:
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        raise ValueError(
            "This strategy shards with FSDP2, and cannot train a FullyShardedDataParallel of your own. Call wrap() or "
            "lockstep.shard in its place, or super()._setup_model in a subclass."
        )
