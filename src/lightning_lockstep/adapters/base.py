"""What all four strategies share: starting the ranks, and the collectives that users call."""

from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_lockstep.adapters import lightning_compat
from lightning_lockstep.adapters.modules import averagers
from lightning_lockstep.adapters.processes import answer_for_children, keep_users_threads, share_cores
from lightning_lockstep.agreement import Safeguards, Watch, meet
from lightning_lockstep.checkpoint import wait_for_saves
from lightning_lockstep.comm import (
    CommStats,
    check_backend,
    choose_backend,
    current_world,
    existing_world,
    open_world,
)
from lightning_lockstep.comm.rendezvous import fresh_store, store_outlives_ranks
from lightning_lockstep.comm.world import DEFAULT_TIMEOUT
from lightning_lockstep.compression import Compressor, make_compressor
from lightning_lockstep.replication import Averager, communicates_in_backward

if TYPE_CHECKING:
    # The attributes come from Lightning's DDPStrategy, the Trainer's or Fabric's.
    _Lightning = Any
else:
    _Lightning = object

_REDUCTIONS: dict[Any, Any] = {None: "sum", "sum": "sum", "mean": "mean", "avg": "mean", "max": "max", "min": "min"}
_START_METHODS = ("popen", "spawn", "fork", "forkserver")
_SHAPE_ADVICE = (
    "Every rank must make this call, with tensors of one shape and dtype. Evaluation gives ranks unequal shares of a "
    "data set that does not divide; Safeguards(exact_evaluation=False) pads it instead."
)

_watch: Watch | None = None


class Strategy(_Lightning):  # type: ignore[misc]
    namespace: ClassVar[lightning_compat.Namespace]
    _saving_alone = False

    def _init_lockstep(
        self,
        *,
        compression: str | Compressor | None,
        shared_memory: bool,
        state_dict_type: str,
        async_save: bool,
        safeguards: Safeguards | None,
        precision_plugin: Any,
        precision: Any,
        **lightning_arguments: Any,
    ) -> None:
        lightning_compat.check_contract(self.namespace)
        plugins = {"precision_plugin": precision_plugin, "precision": precision}
        ours = "precision" if self.namespace.is_fabric else "precision_plugin"
        lightning_arguments[ours] = plugins.pop(ours)
        if any(plugins.values()):
            raise TypeError(f"This strategy takes its precision plugin as {ours}=, not as {plugins.popitem()[0]}=.")
        _check_choice("state_dict_type", state_dict_type, ("full", "sharded"))
        _check_choice("start_method", lightning_arguments["start_method"], _START_METHODS)
        _check_choice("shared_memory", shared_memory, (True, False))
        _check_choice("async_save", async_save, (True, False))
        timeout = lightning_arguments["timeout"]
        if timeout is not None and not (isinstance(timeout, timedelta) and timeout > timedelta(0)):
            raise ValueError(f"timeout must be a positive timedelta, such as timedelta(minutes=5), not {timeout!r}.")
        if not isinstance(safeguards, Safeguards | None):
            raise TypeError(f"safeguards must be a lockstep.Safeguards, such as Safeguards.off(), not {safeguards!r}.")
        super().__init__(**lightning_arguments)
        self.comm_stats = CommStats()
        self._compressor = make_compressor(compression)
        self._shared_memory, self._safeguards = shared_memory, safeguards or Safeguards()
        self._state_dict_type, self._async_save = state_dict_type, async_save

    def wrap_module(self, module: nn.Module) -> nn.Module:
        """Replicate or shard a module, and return what is to be called in its place. Override it to do more."""
        raise NotImplementedError

    def __repr__(self) -> str:
        # Lightning quotes this when it is handed a strategy that was made for its other namespace.
        return f"<{type(self).__name__} {self.namespace.describe()}>"

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        """Lightning's would take over its "ddp" names. `lockstep.register` does that, when asked."""

    def _get_process_group_backend(self) -> str:
        return choose_backend(self._process_group_backend, self.root_device)

    def _resumes_exactly(self) -> bool:
        return self._safeguards.exact_resume

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        keep_users_threads()

    def setup_environment(self) -> None:
        global _watch
        backend = self._get_process_group_backend()
        check_backend(backend, self.root_device)
        if dist.is_initialized() and self._process_group_backend and dist.get_backend().lower() != backend.lower():
            raise ValueError(
                f"process_group_backend={backend!r}, but a process group on {dist.get_backend()} already exists. "
                "Leave the argument out, or call torch.distributed.destroy_process_group() first."
            )
        self._leave_last_world()
        share_cores(self.num_processes)
        patches = lightning_compat.Patches()
        if store_outlives_ranks():
            patches.wrap(dist, "init_process_group", _init_with_fresh_store)
        try:
            super().setup_environment()
        finally:
            patches.undo()
        world = open_world(self._timeout, self._shared_memory, self.comm_stats)
        if self._safeguards.watch_ranks:
            if world.size > 1:
                _watch = Watch(world, self._safeguards.warn_after)
            answer_for_children(self.launcher)
        if self.root_device.type == "cpu":
            world.group(self.root_device)

    def _leave_last_world(self) -> None:
        wait_for_saves()
        world = existing_world()
        if world is not None and world.health.failure is None and not world.health.saw_exception:
            meet("starting a run")
        self._stop_watch()
        if world is not None and world.health.saw_exception:
            world.close()

    def _announce(self, exception: BaseException) -> None:
        if _watch is not None:
            _watch.announce(exception)
        elif (world := existing_world()) is not None:
            world.note_exception()

    def _stop_watch(self) -> None:
        global _watch
        if _watch is not None:
            _watch.stop()
        _watch = None

    def teardown(self) -> None:
        super().teardown()
        self._stop_watch()

    @property
    def _precision_in_use(self) -> Any:
        return self.precision if self.namespace.is_fabric else self.precision_plugin

    def _averager_for(self, module: nn.Module) -> Averager:
        """Each module has a compressor of its own, for as long as it trains under this strategy."""
        if module not in averagers or averagers[module].template is not self._compressor:
            averagers[module] = Averager(self._compressor)
        averager, scaler, device = averagers[module], getattr(self._precision_in_use, "scaler", None), self.root_device
        averager.loss_scale = lambda: scaler and scaler.scale(torch.ones((), device=device))
        averager.begun = False
        return averager

    @property
    def _is_connected(self) -> bool:
        return existing_world() is not None and not self._saving_alone

    def _meet(self, call: str, **keywords: Any) -> None:
        if self._safeguards.match_calls:
            meet(call, **keywords)

    def barrier(self, name: str | None = None) -> None:
        if self._is_connected:
            meet("barrier", detail=f" {name!r}" if name else "")
            if self.root_device.type != "cpu":
                super().barrier()  # waits for the device too

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if not self._is_connected:
            return obj
        self._meet(f"broadcast from rank {src}")
        world = current_world()
        received = world.control.gather_objects(obj if world.rank == src else None)
        return obj if world.rank == src else received[src]

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if not self._is_connected:
            return tensor
        if among_all := group in (None, dist.group.WORLD):
            self._meet(f"all_gather of {_describe(tensor)}", advice=_SHAPE_ADVICE)
        if sync_grads or not among_all:
            stacked: Tensor = super().all_gather(tensor, group, sync_grads)
            if stacked.grad_fn is not None and (gather := stacked.grad_fn.next_functions[0][0]) is not None:
                communicates_in_backward(gather)
            return stacked
        ranks = current_world().group(tensor.device)
        gathered = tensor.new_empty((ranks.size, *tensor.shape))
        ranks.all_gather(gathered, tensor.contiguous())
        return gathered

    def _all_reduce(self, tensor: Any, group: Any, reduce_op: Any, stock: Any) -> Any:
        if not isinstance(tensor, Tensor) or not self._is_connected:
            return tensor
        if group not in (None, dist.group.WORLD):
            return stock(tensor, group, reduce_op)
        name = reduce_op.lower() if isinstance(reduce_op, str) else getattr(reduce_op, "name", str(reduce_op)).lower()
        op = _REDUCTIONS.get(None if reduce_op is None else name)
        self._meet(f"all_reduce ({op or name}) of {_describe(tensor)}", advice=_SHAPE_ADVICE)
        if op is None or tensor.is_sparse:
            return stock(tensor, group, reduce_op)
        ranks = current_world().group(tensor.device)
        result = tensor.detach().contiguous()
        if op == "mean" and not (tensor.is_floating_point() or tensor.is_complex()):
            # Lightning writes the mean back into the integers, and so rounds it down.
            total = result.to(torch.int64, copy=True)
            ranks.all_reduce(total)
            return total / ranks.size
        ranks.all_reduce(result, op)
        if not tensor.is_contiguous():
            tensor.detach().copy_(result)
        return tensor

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if not self._is_connected:
            return decision
        votes = meet("agreeing on a decision", bool(decision))
        return bool(min(votes) if all else max(votes))


def _init_with_fresh_store(init: Any, *args: Any, **kwargs: Any) -> None:
    store = fresh_store(kwargs["rank"], kwargs["world_size"], kwargs["timeout"] or DEFAULT_TIMEOUT)
    init(*args, store=store, **kwargs)


def _describe(tensor: Tensor) -> str:
    return f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)}"


def _check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r} is unknown. Choose one of {', '.join(map(repr, choices))}.")
