"""Averaging the gradients of whole parameters, for DDP and for what a sharded model keeps whole."""

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from types import MappingProxyType

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_lockstep.agreement.models import bundles, unbundle
from lightning_lockstep.comm import Group
from lightning_lockstep.compression import Compressor, make_compressor
from lightning_lockstep.compression.casts import Cast


class UsageTracker:
    """Which parameters got a gradient since the ranks last averaged them. Frozen ones count once they are unfrozen."""

    def __init__(
        self, module: nn.Module, parameters: Mapping[str, nn.Parameter], on_gradient: Callable[[], object] = tuple
    ) -> None:
        self._module, self._seen = module, {id(parameter) for parameter in module.parameters()}
        self.parameters = {name: p for name, p in parameters.items() if p.is_floating_point() or p.is_complex()}
        self.since_sync: set[str] = set()
        self.this_pass: set[str] = set()
        with trainable(self.parameters.values()):
            handles = [
                parameter.register_post_accumulate_grad_hook(
                    partial(_note, name, on_gradient, self.since_sync, self.this_pass)
                )
                for name, parameter in self.parameters.items()
            ]
        self.close = weakref.finalize(self, lambda: [handle.remove() for handle in handles])

    def unsynced(self) -> dict[str, nn.Parameter]:
        """`zero_grad` may have dropped some since."""
        return {name: p for name, p in self.parameters.items() if name in self.since_sync and p.grad is not None}

    def refuse_newcomers(self, parameters: Iterable[Tensor]) -> None:
        """Of an optimizer's parameters, none may have joined the module since it was set up."""
        unseen = {id(parameter) for parameter in parameters} - self._seen
        for name, parameter in self._module.named_parameters() if unseen else ():
            if id(parameter) in unseen:
                raise RuntimeError(
                    f"{name} was added to the model after set-up, so each rank would train a copy of its own. Create "
                    "it earlier, in __init__, setup or configure_model, and keep it frozen until it is needed."
                )
        self._seen |= unseen

    def clear(self) -> None:
        self.since_sync.clear()
        self.this_pass.clear()


def _note(name: str, callback: Callable[[], object], since_sync: set[str], this_pass: set[str], _: Tensor) -> None:
    callback()
    since_sync.add(name)
    this_pass.add(name)


@contextlib.contextmanager
def trainable(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


class Averager:
    """Takes means over ranks, through the compressor if there is one, and counts what that saves."""

    def __init__(self, template: Compressor | None) -> None:
        self.template, self.compressor = template, make_compressor(template)
        self.loss_scale: Callable[[], Tensor | None] = lambda: None
        self.begun = False

    @property
    def compresses_scatters(self) -> bool:
        return self.compressor is not None and self.compressor.scatters

    @property
    def needs_turns(self) -> bool:
        """Whether a scatter must wait for an all-reduce in the background. A cast has no state to share."""
        return self.compresses_scatters and not isinstance(self.compressor, Cast)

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

    def reduce_scatter(self, output: Tensor, input: Tensor, group: Group) -> None:
        if self.compressor is None or not self.compressor.scatters:
            group.reduce_scatter(output, input, "mean")
            return
        with _compressing(input.device, group, output.nbytes * (group.size - 1)):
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
                average_sparse(parameter.grad, None)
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
    dist.all_reduce(gradient.div_(dist.get_world_size(process_group)), group=process_group)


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
