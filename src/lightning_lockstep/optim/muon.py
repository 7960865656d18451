"""torch's Muon, with each matrix orthogonalised by one rank.

Note [Owners]
Momentum is updated on the shards. One all-to-all then brings each matrix whole to its owner, which runs torch's own
iteration on it, and a second returns the rows. Replicas have whole matrices already, and only exchange the results.
Matrices travel in bf16, to which the iteration rounds them first anyway, so the result is one process's to the bit.
"""

import functools
import heapq
import inspect
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Muon, Optimizer

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import Group
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.dims import Ranks
from lightning_lockstep.layout import TensorLayout
from lightning_lockstep.patches import Patches
from lightning_lockstep.torch_compat import local_tensor

_ADVICE = "The ranks share Muon's work, so all of them must step it, with gradients for the same matrices."


class _Matrix(NamedTuple):
    """One parameter. `weight`, `gradient` and `momentum` are this rank's part."""

    layout: TensorLayout
    weight: Tensor
    gradient: Tensor
    momentum: Tensor
    settings: dict[str, Any]

    @property
    def shape(self) -> torch.Size:
        return self.layout.shape

    def direction(self) -> Tensor:
        """Update the momentum, and return this rank's rows of what is to be orthogonalised."""
        beta = self.settings["momentum"]
        self.momentum.lerp_(self.gradient, 1 - beta)
        return self.gradient.lerp(self.momentum, beta) if self.settings["nesterov"] else self.momentum

    def orthogonalised(self, whole: Tensor) -> Tensor:
        coefficients, steps, eps = (self.settings[name] for name in ("ns_coefficients", "ns_steps", "eps"))
        return torch_compat.orthogonalise(whole.view(self.shape), coefficients, steps, eps)

    def descend(self, update: Tensor) -> None:
        """Apply the weight decay, and this rank's rows of the orthogonalised `update`."""
        rate = self.settings["lr"]
        if isinstance(rate, Tensor):
            rate = cast(float, rate.squeeze())
        self.weight.mul_(1 - rate * self.settings["weight_decay"])
        adjusted = torch_compat.adjusted_muon_rate(rate, self.settings["adjust_lr_fn"], self.shape)
        self.weight.add_(update.view(self.weight.shape).to(self.weight.device), alpha=-adjusted)


class Parameters(NamedTuple):
    """What their model knows of an optimizer's parameters."""

    # The ids of those that are equal on all ranks.
    replicated: Container[int] = ()
    # The ranks that hold one copy of a parameter between them, if a plan for tensor parallelism has sliced it.
    slicing_ranks: Callable[[Tensor], Ranks | None] = lambda parameter: None
    # It is called before shards are written.
    before_edit: Callable[[], object] = tuple


def divide_work(optimizer: Optimizer, patches: Patches, parameters: Parameters) -> None:
    """Divide Muon's work on sharded and on replicated parameters between the ranks.

    torch's own step gives the same result more slowly. It stays for a subclass that overrides it, and on a torch whose
    Muon is built in another way.
    """
    if not isinstance(optimizer, Muon) or torch_compat.lacking(torch_compat.Feature.MUON):
        return
    if inspect.unwrap(type(optimizer).step) is inspect.unwrap(Muon.step):
        patches.wrap(optimizer, torch_compat.MUON_LISTS_GROUP, _list_the_rest, optimizer, parameters)


def _list_the_rest(
    optimizer: Muon,
    parameters: Parameters,
    list_group: Callable[..., bool],
    group: dict[str, Any],
    *lists: list[Tensor],
) -> bool:
    """Stand in for the method by which Muon lists a group's tensors, and leave the divided matrices out.

    In the call for the first group, it updates the divided matrices of all groups itself.
    """
    with torch_compat.without_subclass_hooks():
        if group is optimizer.param_groups[0]:
            by_ranks = defaultdict(list)
            for settings in optimizer.param_groups:
                divided = [p for p in settings["params"] if _is_divided(p, settings, parameters)]
                weights: list[Tensor] = []
                gradients: list[Tensor] = []
                momenta: list[Tensor] = []
                list_group({**settings, "params": divided}, weights, gradients, momenta)
                for weight, gradient, momentum in zip(weights, gradients, momenta, strict=True):
                    layout = TensorLayout.of(weight)
                    rows = local_tensor(weight).detach(), local_tensor(gradient), local_tensor(momentum)
                    by_ranks[layout.mesh, parameters.slicing_ranks(weight)].append(_Matrix(layout, *rows, settings))
            for (mesh, slicing_ranks), matrices in by_ranks.items():
                if mesh is not None:
                    parameters.before_edit()
                _update(matrices, mesh, slicing_ranks)
        rest = [p for p in group["params"] if not _is_divided(p, group, parameters)]
    return list_group({**group, "params": rest}, *lists)


def _is_divided(parameter: Tensor, settings: dict[str, Any], parameters: Parameters) -> bool:
    """Whether one rank orthogonalises this matrix for all."""
    if parameter.dtype == torch.bfloat16 and not settings["nesterov"]:  # torch then normalises the momentum itself
        return False
    if id(parameter) in parameters.replicated or TensorLayout.of(parameter).is_cut_into_rows:
        return True
    return parameters.slicing_ranks(parameter) is not None


def _update(matrices: list[_Matrix], mesh: DeviceMesh | None, slicing_ranks: Ranks | None) -> None:
    context = ParallelContext.current()
    device = matrices[0].weight.device if mesh is None else torch.device(mesh.device_type)
    if device.type == context.device.type:
        device = context.device
    context.announce(f"Muon's step on {len(matrices)} matrices", _ADVICE)
    if mesh is None:
        _update_replicas(matrices, context.group(context.dims.gradients, device), device)
    else:
        ranks = slicing_ranks or mesh.get_group(mesh.ndim - 1)
        _update_shards(matrices, context.group(ranks, device), device)


def _update_replicas(matrices: list[_Matrix], group: Group, device: torch.device) -> None:
    """Update matrices that every rank has whole. A sum with zeros gathers the results, however they are spread."""
    sizes = [matrix.shape.numel() for matrix in matrices]
    updates = torch.zeros(sum(sizes), dtype=torch.bfloat16, device=device)
    for matrix, owner, update in zip(matrices, _owners(matrices, group.size), updates.split(sizes), strict=True):
        direction = matrix.direction()
        if owner == group.rank:
            update.view(matrix.shape).copy_(matrix.orthogonalised(direction.contiguous()))
    group.all_reduce(updates)
    for matrix, update in zip(matrices, updates.split(sizes), strict=True):
        matrix.descend(update)


def _update_shards(matrices: list[_Matrix], group: Group, device: torch.device) -> None:
    """Update matrices that are divided between the ranks of `group`. See Note [Owners]."""
    owned = sorted(zip(_owners(matrices, group.size), matrices, strict=True), key=lambda pair: pair[0])
    sizes = [matrix.weight.numel() for _, matrix in owned]
    sends = [0] * group.size
    outgoing = torch.empty(sum(sizes), dtype=torch.bfloat16, device=device)
    for (owner, matrix), rows in zip(owned, outgoing.split(sizes), strict=True):
        rows.view(matrix.weight.shape).copy_(matrix.direction())
        sends[owner] += len(rows)

    mine = [matrix for owner, matrix in owned if owner == group.rank]
    boxes = [[by_rank[rank] for rank in group.ranks] for by_rank in (matrix.layout.boxes() for matrix in mine)]
    by_sender = [[of_matrix[place].numel for of_matrix in boxes] for place in range(group.size)]
    receives = list(map(sum, by_sender))
    incoming = group.all_to_all(outgoing, sends, receives)
    del outgoing
    pieces = incoming.split([size for of_sender in by_sender for size in of_sender]) if mine else ()
    for index, matrix in enumerate(mine):
        parts = [piece.view(box.sizes) for piece, box in zip(pieces[index :: len(mine)], boxes[index], strict=True)]
        assert sum(box.numel for box in boxes[index]) == matrix.shape.numel(), "the group must hold all of a matrix"
        whole = incoming.new_empty(matrix.shape)
        torch_compat.COPY_EACH([box.view(whole) for box in boxes[index]], parts)
        update = matrix.orthogonalised(whole)
        torch_compat.COPY_EACH(parts, [box.view(update) for box in boxes[index]])

    updates = group.all_to_all(incoming, receives, sends)
    for (_, matrix), rows in zip(owned, updates.split(sizes), strict=True):
        matrix.descend(rows)


def _owners(matrices: Sequence[_Matrix], ranks: int) -> list[int]:
    return _balance(tuple(matrix.shape for matrix in matrices), ranks)


@functools.lru_cache(maxsize=16)
def _balance(shapes: tuple[torch.Size, ...], ranks: int) -> list[int]:
    """Choose an owner for each matrix: the dearest matrix first, each to the rank with the least work so far."""
    costs = [min(shape) ** 2 * (2 * max(shape) + min(shape)) for shape in shapes]
    loads = [(0, rank) for rank in range(ranks)]  # a heap, with the least work first
    owners = [0] * len(shapes)
    for index in sorted(range(len(shapes)), key=costs.__getitem__, reverse=True):
        load, rank = loads[0]
        owners[index] = rank
        heapq.heapreplace(loads, (load + costs[index], rank))
    return owners
