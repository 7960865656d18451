"""Averaging the gradients of whole parameters, for DDP and for what a sharded model keeps whole."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import MappingProxyType

import torch
from torch import Tensor, nn

from lightning_lockstep.comm import Group
from lightning_lockstep.compression import Compressor, make_compressor
from lightning_lockstep.compression.compressor import Scattered, Topology, call_in_place
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.replication.sparse import average_sparse
from lightning_lockstep.replication.state import bundles, unbundle


class Averager:
    """Takes means over ranks, through the compressor if there is one, and counts what that saves."""

    def __init__(self, template: Compressor | None) -> None:
        # The template never gets any state, so a pickle of the module holds it in place of the compressor.
        self.template = template
        self.compressor = make_compressor(template)
        self.loss_scale: Callable[[], Tensor | None] = lambda: None
        self.begun = False

    def attach(self, context: ParallelContext, is_sharded: bool = False) -> None:
        """Tell the compressor where the ranks are, if it needs to know. Every rank calls it."""
        if self.compressor is None or not self.compressor.needs_topology:
            return
        dims = context.dims
        nodes = dims.nodes()
        node = None if nodes is None else context.split(nodes, "gradients")

        def node_of(group: Group) -> Group | None:
            return context.group(node) if node is not None and group.size == dims.model.size else None

        node_of(context.group(dims.model))  # connect the node now, and not from a background thread
        shards = context.group(dims.shard) if is_sharded else None
        self.compressor.set_topology(Topology(node_of, shards, has_replicas=dims.replicate.size > 1))

    @property
    def compresses_scatters(self) -> bool:
        return self.compressor is not None and self.compressor.scatters

    @property
    def needs_turns(self) -> bool:
        """Whether a reduce-scatter must wait for an all-reduce that runs in the background."""
        compressor = self.compressor
        return compressor is not None and compressor.scatters and not compressor.allows_concurrent_calls

    def begin(self) -> None:
        """Tell the compressor that a backward pass has begun. Call it before each reduction: only the first counts."""
        if self.compressor is not None and not self.begun:
            self.compressor.begin_backward(self.loss_scale())
        self.begun = True

    def end(self, unused: Collection[str] = ()) -> None:
        """Tell the compressor that the backward pass has ended, and which parameters no rank has used."""
        if self.compressor is not None and self.begun:
            self.compressor.end_backward(unused)
        self.begun = False

    def all_reduce(self, flat: Tensor, views: Mapping[str, Tensor], group: Group) -> None:
        """Replace `flat` by its mean. `views` are the gradients in it, by name, which only a compressor needs."""
        if self.compressor is None or group.size == 1:
            group.all_reduce(flat, "mean")
            return
        with _compressing(flat.device, group, group.all_reduce_bytes(flat.nbytes)):
            call_in_place(self.compressor.all_reduce, MappingProxyType(views), group)

    def reduce_scatter(self, output: Tensor, input: Tensor, layout: Sequence[Scattered], group: Group) -> None:
        """Write this rank's part of the mean of `input` to `output`. `layout` lists the gradients in each part."""
        if self.compressor is None or not self.compressor.scatters:
            group.reduce_scatter(output, input, "mean")
            return
        with _compressing(input.device, group, output.nbytes * (group.size - 1)):
            self.compressor.reduce_scatter_named(output, input, layout, group)

    @torch.no_grad()
    def average(
        self,
        parameters: Mapping[str, nn.Parameter],
        group: Group,
        sparse_entries: Mapping[str, Sequence[int]] = MappingProxyType({}),
    ) -> None:
        """Average gradients outside any bucket or unit. A rank that lacks one counts it as zero.

        `sparse_entries` are `Usage`'s, if the ranks have just agreed.
        """
        names = {}
        gradients = []
        for name, parameter in parameters.items():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            if parameter.grad.is_sparse:
                average_sparse(parameter.grad, group, sparse_entries.get(name))
            else:
                gradients.append(parameter.grad)
                names[id(parameter.grad)] = name
        for bundle in bundles(gradients):
            flat = torch.cat([gradient.reshape(-1) for gradient in bundle])
            parts = zip(bundle, flat.split([gradient.numel() for gradient in bundle]), strict=True)
            self.begin()
            self.all_reduce(flat, {names[id(grad)]: part.view(grad.shape) for grad, part in parts}, group)
            unbundle(flat, bundle)


@contextlib.contextmanager
def _compressing(device: torch.device, group: Group, dense_bytes: int) -> Iterator[None]:
    """Run a compressor's collective, and count the bytes that it sends beside the `dense_bytes` that it replaces."""
    before = group.bytes_sent
    # A manual backward pass runs inside the step's autocast.
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield
    group.stats.dense_gradient_bytes += dense_bytes
    group.stats.compressed_gradient_bytes += group.bytes_sent - before
