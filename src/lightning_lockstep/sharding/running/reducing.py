"""A unit's reduce-scatter: which gradients FSDP2 is to reduce, and the object that it calls to carry them.

Note [Reducing in the background]
FSDP2 hands the reduced buffer out as `.grad` without reading it, unless it must cast, divide, accumulate or call a
hook. So between CPU hosts the buffer can be filled while the backward pass goes on.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import Group, Pending
from lightning_lockstep.compression.compressor import Scattered
from lightning_lockstep.control import Phase
from lightning_lockstep.layout import TensorLayout
from lightning_lockstep.replication.state import bundles, unbundle
from lightning_lockstep.sharding.running.accumulation import Sync
from lightning_lockstep.sharding.running.buffers import Buffers
from lightning_lockstep.sharding.running.calls import UNITS_ADVICE
from lightning_lockstep.sharding.running.held_back import HeldBack, set_gradient
from lightning_lockstep.sharding.running.uneven import UnevenReduction, Wanted, add_gradient
from lightning_lockstep.torch_compat import AVERAGED_DTYPES, first_divisor, local_tensor

if TYPE_CHECKING:
    from lightning_lockstep.sharding.running.unit import Unit

_JOBS_AHEAD = 2


@dataclass
class _ComingReduction:
    """One reduction, from its preparation to its last collective."""

    layout: list[Scattered]
    shards: list[nn.Parameter]
    dtype: torch.dtype | None  # of the shards' gradients
    in_background: bool
    # The mean over the replicas is left to a later batch. See Note [Accumulating in shards].
    defers_replicas: bool
    # What FSDP2 has yet to divide the result by.
    last_divisor: float = 1.0
    scatter: Pending | None = None

    @functools.cached_property
    def length(self) -> int:
        return sum([each.padded for each in self.layout])


class Reduction:
    """Averages a unit's gradients: within the shard group, then across the replicas."""

    def __init__(self, unit: "Unit", held_back: HeldBack) -> None:
        self._unit = unit
        self._model = unit.model
        self._weights = unit.weights
        self._held_back = held_back
        self.names = [service.name for service in self._weights.services]
        self._layout = [
            Scattered(name, torch.Size(layout.box.sizes), layout.padded_numel, layout.within_slice.shape)
            for name, layout in zip(self.names, map(TensorLayout.of, self._weights.shards), strict=True)
        ]
        self._coming: _ComingReduction | None = None
        self._results = Buffers(self._model.buffers.keeps)
        self.uneven = UnevenReduction(unit)
        self.last_dtype: torch.dtype | None = None  # in which the gradients travelled

        mesh = unit.device_mesh
        self._has_replicas = self._model.dims.replicate.size > 1 and mesh.size() < self._model.dims.gradients.size
        # Without a shard group FSDP2 scatters nothing, and on a mesh of the user's it goes on to all-reduce.
        self.ends_in_hook = self._has_replicas or mesh.size() == 1 or mesh.ndim > 1
        # All ranks split layers. FSDP2 is still needed to offload gradients without waiting for the device.
        is_one_group = self._model.dims.gradients.size == 1 < self._model.dims.layer.size
        self._is_alone = is_one_group and unit.is_ordinary and not self._model.options.offloads
        unit.fsdp.controls.set_custom_reduce_scatter(self)
        if self.ends_in_hook:
            unit.fsdp.controls.set_all_reduce_hook(self.after_scatter)

    def unreduced(self) -> list[str]:
        """The parameters whose gradients have not been reduced: so far in this pass, or under no-sync."""
        return [name for name, copy in zip(self.names, self._weights.copies, strict=False) if copy.grad is not None]

    def prepare(self, used: Collection[str] | None = None) -> None:
        """Give the copies the gradients that all ranks will reduce. Under no-sync, hold them back instead.

        FSDP2 reduces whatever gradients the copies have, and all ranks must reduce the same ones. `used` has those that
        any rank has, if the ranks have agreed on it already.
        """
        present = tuple(copy.grad is not None for copy in self._weights.copies) or (False,) * len(self.names)
        if not self._unit.fsdp.reduces.is_on:
            self.hold_back(present)
            return
        self._held_back.release(self._model.has_outside_gradients)
        with torch_compat.without_subclass_hooks():
            if not self._model.context.safeguards.match_calls:
                wanted = present
            elif used is not None:
                wanted = self.among(used)
            else:
                wanted = self._choose_or_reduce(present)
            if any(wanted):
                self._unit.let_train(list(compress(self._weights.shards, wanted)))
                _fill_in_zeros(list(compress(self._weights.copies, wanted)))
                self.sum_partial([copy.grad for copy in self._weights.copies])
                if self._is_alone and not torch_compat.has_accumulation_hooks(self._weights.shards):
                    self._hand_over(wanted)
                else:
                    self.expect(wanted)

    def _hand_over(self, wanted: Wanted) -> None:
        """Move the copies' gradients to the shards. FSDP2 would pack them and copy them again, to send nothing."""
        for shard, copy in compress(zip(self._weights.shards, self._weights.copies, strict=True), wanted):
            assert copy.grad is not None
            add_gradient(shard, copy.grad)
            copy.grad = None
        self._model.averager.begin()

    def sum_partial(self, gradients: Sequence[Tensor | None]) -> None:
        """Of a gradient for each parameter, complete those of which this rank has a term. See Note [Slices]."""
        indices = self._weights.indices
        partial = (gradients[indices[service]] for service, split in self._weights.split.items() if split.is_partial)
        for bundle in bundles(gradient for gradient in partial if gradient is not None):
            flat = torch.cat([gradient.flatten() for gradient in bundle])
            self._model.context.group(self._model.dims.layer).all_reduce(flat)
            unbundle(flat, bundle)

    def hold_back(self, present: Wanted) -> None:
        """Keep the `present` gradients whole. The unit may not be gathered again before they are reduced."""
        if any(present):
            with torch_compat.without_subclass_hooks():
                self._unit.let_train(list(compress(self._weights.shards, present)))
            self._held_back.hold()

    def among(self, names: Collection[str]) -> Wanted:
        return tuple(name in names for name in self.names)

    def expect(self, wanted: Wanted, may_be_in_background: bool = True) -> None:
        """Decide how the `wanted` gradients are reduced. See Note [Reducing in the background]."""
        model = self._model
        shards = list(compress(self._weights.shards, wanted))
        layout = list(compress(self._layout, wanted))
        may_finish_later = self._has_replicas or model.reduces_over_network
        has_hooks = may_finish_later and torch_compat.has_accumulation_hooks(shards)  # they need the result at once
        defers_replicas = self._has_replicas and model.sync is not Sync.ALL and not has_hooks
        taken_along = () if defers_replicas else model.unaveraged.names
        in_background = (
            may_be_in_background
            and model.reduces_over_network
            and self._unit.is_ordinary
            and not model.has_outside_gradients
            and not has_hooks
            and all(shard.grad is None or each.name in taken_along for shard, each in zip(shards, layout, strict=True))
        )
        model.reductions.wait(keep=_JOBS_AHEAD if in_background else 0)  # each holds a whole gradient
        if model.averager.compresses_scatters or not defers_replicas:
            model.averager.begin()
        self._coming = _ComingReduction(layout, shards, shards[0].grad_dtype, in_background, defers_replicas)

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Give FSDP2 a buffer. It asks for the whole gradients', and then for the smaller one that becomes `.grad`."""
        is_result = self._coming is not None and size[0] == self._coming.length
        return (self._results if is_result else self._model.buffers).take(size, dtype, device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> None:
        averager = self._model.averager
        shards = self._model.context.group(group, output_tensor.device)
        coming = self._take_coming(output_tensor)
        is_mean = op == dist.ReduceOp.AVG
        if not is_mean:
            self._note_sum(coming, output_tensor.dtype)

        def job() -> None:
            if is_mean or op == dist.ReduceOp.SUM:
                averager.reduce_scatter(output_tensor, input_tensor, coming.layout, shards)
                if not is_mean:
                    output_tensor.mul_(shards.size)
            else:
                dist.reduce_scatter_tensor(output_tensor, input_tensor, op, group)

        coming.scatter = self._start(shards, "reduce_scatter", job, coming.in_background)
        if self.ends_in_hook:
            self._coming = coming

    def _note_sum(self, coming: _ComingReduction, dtype: torch.dtype) -> None:
        """With a sum FSDP2 divides by itself, before and after, and so reads the result at once."""
        coming.in_background = False
        if dtype in AVERAGED_DTYPES:
            coming.defers_replicas = False
            self._model.averager.begin()
            self._model.reductions.note_users_divisor(self._model.context)
        else:
            ranks = self._unit.device_mesh.size()
            coming.last_divisor = ranks / first_divisor(ranks)

    def after_scatter(self, output: Tensor) -> None:
        """Take the mean over the replicas. FSDP2 does not know of them, so that we can compress this traffic."""
        coming = self._take_coming(output)
        _keep_for_current_stream(output)  # FSDP2 made it on another stream, and may let go of it while this one works
        if not self._has_replicas:
            return
        if coming.defers_replicas:
            self._model.unaveraged.names.update(each.name for each in coming.layout)
            return
        averager = self._model.averager
        replicas = self._model.context.group(self._model.dims.replicate)
        scatter = coming.scatter
        accumulated = self._take_accumulated(coming)

        def job() -> None:
            if scatter is not None:
                scatter.future.result()
            parts = zip(coming.layout, output.split([each.padded for each in coming.layout]), strict=True)
            views = {each.name: part[: each.shape.numel()].view(each.shape) for each, part in parts}
            while accumulated:
                name, gradient = accumulated.popitem()
                views[name].add_(gradient.to(output.device), alpha=coming.last_divisor)
            averager.all_reduce(output, views, replicas)

        # One compressor serves both groups, and is promised one call at a time.
        in_background = coming.in_background and not (averager.needs_turns and scatter is not None)
        if scatter is not None and not (in_background and replicas.overlaps):
            scatter.wait()
        self._start(replicas, "all_reduce", job, in_background)

    def _take_accumulated(self, coming: _ComingReduction) -> dict[str, Tensor]:
        """Take what earlier batches have added up off the shards. See Note [Accumulating in shards]."""
        unaveraged = self._model.unaveraged.names
        accumulated = {}
        with torch_compat.without_subclass_hooks():
            for each, shard in zip(coming.layout, coming.shards, strict=True):
                if each.name in unaveraged and shard.grad is not None:
                    accumulated[each.name] = local_tensor(shard.grad)
                    _keep_for_current_stream(accumulated[each.name])
                    shard.grad = None
                unaveraged.discard(each.name)
        return accumulated

    def _choose_or_reduce(self, present: Wanted) -> Wanted:
        """Choose the gradients that FSDP2 is to reduce before the ranks know which were used: all that train.

        See Note [Unused parameters]. If other ranks have skipped the unit, they are reduced here, and none are left.
        """
        model = self._model
        control = model.context.control
        wanted = tuple(has or shard.requires_grad for has, shard in zip(present, self._weights.shards, strict=True))
        if not any(wanted):
            return wanted
        used_here = model.backward.note_used(compress(self.names, present))
        if self._weights.has_accumulation_hooks():  # they would see zeros that are taken back later
            call = f"reducing {self._unit.label}, whose parameters have hooks"
            used, _ = model.usage.agree(control, call, compress(self.names, present), advice=UNITS_ADVICE)
            control.enter(Phase.BACKWARD)
            return self.among(used)
        if not control.announce(self.uneven.call(wanted), UNITS_ADVICE):
            self.uneven.serve(wanted)
            return ()
        if wanted != present:
            model.usage.before_zeros(name for name in compress(self.names, wanted) if name not in used_here)
        return wanted

    def _take_coming(self, output: Tensor) -> _ComingReduction:
        if self._coming is None:  # a method that was given to `register_fsdp_forward_method` bypasses our hooks
            self._model.context.announce(f"reducing {len(output)} values of {self._unit.label}")
            with torch_compat.without_subclass_hooks():
                self.expect(tuple(shard.requires_grad for shard in self._weights.shards), may_be_in_background=False)
        coming, self._coming = self._coming, None
        assert coming is not None
        coming.in_background &= output.dtype == coming.dtype
        self.last_dtype = output.dtype
        if not output.is_cpu:
            self._model.reductions.note_stream(torch.accelerator.current_stream(output.device))
        return coming

    def _start(self, group: Group, kind: str, job: Callable[[], None], in_background: bool) -> Pending | None:
        jobs = self._model.reductions
        if not in_background:
            jobs.wait()
            job()
            return None
        pending = group.start(kind, job)
        jobs.add(pending)
        return pending


def _keep_for_current_stream(tensor: Tensor) -> None:
    """Keep a device's allocator from reusing the tensor's memory until the current stream has done its work so far."""
    if not tensor.is_cpu:
        tensor.record_stream(torch.accelerator.current_stream(tensor.device))


def _fill_in_zeros(copies: Sequence[Tensor]) -> None:
    """Give each copy a gradient, all of one dtype. Those that no-sync has held back may be wider than new ones."""
    gradients = [copy.grad for copy in copies]
    dtypes = {None if gradient is None else gradient.dtype for gradient in gradients}
    if len(dtypes) == 1 and None not in dtypes:
        return
    dtype = functools.reduce(torch.promote_types, dtypes - {None} or {copies[0].dtype})  # type: ignore[arg-type]
    for copy, gradient in zip(copies, gradients, strict=True):
        set_gradient(copy, torch.zeros_like(copy, dtype=dtype) if gradient is None else gradient.to(dtype))
