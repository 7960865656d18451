"""Averaging the gradients of whole parameters, for DDP and for what a sharded model keeps whole."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import MappingProxyType

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_lockstep.comm import Group
from lightning_lockstep.compression import Compressor, make_compressor
from lightning_lockstep.compression.casts import Cast
from lightning_lockstep.compression.int8 import Int8, Scattered
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.replication.state import bundles, unbundle


class Averager:
    """Takes means over ranks, through the compressor if there is one, and counts what that saves."""

    def __init__(self, template: Compressor | None) -> None:
        self.template, self.compressor = template, make_compressor(template)
        self.loss_scale: Callable[[], Tensor | None] = lambda: None
        self.begun = False

    def attach(self, context: ParallelContext, is_sharded: bool = False) -> None:
        """Tell a compressor that minds where the ranks are. Every rank calls it."""
        if not isinstance(self.compressor, Int8):
            return
        dims = context.dims
        nodes = dims.nodes()
        node = None if nodes is None else context.split(nodes, "gradients")

        def node_of(group: Group) -> Group | None:
            return context.group(node) if node is not None and group.size == dims.model.size else None

        node_of(context.group(dims.model))  # its connections are not made in the background
        self.compressor.node_of = node_of
        if is_sharded:
            self.compressor.serve_shards(context.group(dims.shard), dims.replicate.size > 1)

    @property
    def needs_turns(self) -> bool:
        """Whether a scatter must wait for an all-reduce in the background. A cast has no state to share."""
        return self.compressor is not None and self.compressor.scatters and not isinstance(self.compressor, Cast)

    def begin(self) -> None:
        """Call before each reduction. Only a backward pass's first call does anything."""
        if self.compressor is not None and not self.begun:
            self.compressor.begin_backward(self.loss_scale())
        self.begun = True

    def end(self, unused: Collection[str] = ()) -> None:
        if self.compressor is not None and self.begun:
            self.compressor.end_backward(unused)
        self.begun = False

    def all_reduce(self, flat: Tensor, views: Mapping[str, Tensor], group: Group) -> None:
        """`views` are the gradients that lie in `flat`, by name. Only a compressor needs them."""
        if self.compressor is None or group.size == 1:
            group.all_reduce(flat, "mean")
            return
        with _compressing(flat.device, group, group.all_reduce_bytes(flat.nbytes)):
            _in_place(self.compressor.all_reduce, MappingProxyType(views), group)

    def reduce_scatter(self, output: Tensor, input: Tensor, layout: Sequence[Scattered], group: Group) -> None:
        if self.compressor is None or not self.compressor.scatters:
            group.reduce_scatter(output, input, "mean")
            return
        with _compressing(input.device, group, output.nbytes * (group.size - 1)):
            if isinstance(self.compressor, Int8):
                self.compressor.scatter_named(output, input, layout, group)
            else:
                _in_place(self.compressor.reduce_scatter, output, input, group)

    @torch.no_grad()
    def average(self, parameters: Mapping[str, nn.Parameter], group: Group) -> None:
        """Average gradients outside any bucket or unit. A rank that lacks one counts it as zero."""
        names = {}
        gradients = []
        for name, parameter in parameters.items():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if parameter.grad.is_sparse:
                average_sparse(parameter.grad, group.process_group)
            else:
                gradients.append(parameter.grad)
                names[id(parameter.grad)] = name
        for bundle in bundles(gradients):
            flat = torch.cat([gradient.reshape(-1) for gradient in bundle])
            parts = zip(bundle, flat.split([gradient.numel() for gradient in bundle]), strict=True)
            self.begin()
            self.all_reduce(flat, {names[id(grad)]: part.view(grad.shape) for grad, part in parts}, group)
            unbundle(flat, bundle)


def average_sparse(gradient: Tensor, process_group: dist.ProcessGroup | None) -> None:
    """By torch's own collective. A rank without a process group is alone."""
    if process_group is not None:
        dist.all_reduce(gradient.div_(process_group.size()), group=process_group)


def _in_place(method: Callable[..., object], *arguments: object) -> None:
    """A mean that is handed back instead would leave each rank training on its own gradient."""
    if method(*arguments) is not None:
        raise TypeError(f"{method.__qualname__} must write its result in place, as `copy_` does, and return None.")


@contextlib.contextmanager
def _compressing(device: torch.device, group: Group, dense_bytes: int) -> Iterator[None]:
    before = group.bytes_sent
    # A manual backward pass runs inside the step's autocast.
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield
    group.stats.dense_gradient_bytes += dense_bytes
    group.stats.compressed_gradient_bytes += group.bytes_sent - before
