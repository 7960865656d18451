"""What the graph shows of the items that a loss reduces: where they come from, and how many of them count."""

import enum

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.numerics.graph import (
    Edge,
    Node,
    constant_operand,
    inputs,
    operation,
    past_neutral,
    reduced_dims,
    shape,
    signed,
    size,
    upstream,
)

# A penalty on the weights takes fewer operations than this.
_DEEPEST_PENALTY = 12
# How far before a reduction we look for what was done to the batch.
_NEAR = 6
_ELEMENTWISE = {"Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Pow", "Abs", "Sqrt", "Log", "Exp", "Relu"}
_ELEMENTWISE |= {"Clamp", "ClampMin", "Maximum", "Minimum", "Where", "MaskedFill"}
_ELEMENTWISE |= {"MseLoss", "SmoothL1Loss", "HuberLoss"}
# These take the batch in without showing it as an input.
_HIDE_DATA = frozenset(("Embedding", "EmbeddingBag", "Index", "IndexSelect", "Gather", "NllLoss", "NllLoss2D"))
_HIDE_ANYTHING = frozenset(("CompiledFunction", "CheckpointFunction"))
# torch's differentiable collectives, and the usual names of those that people write.
_COLLECTIVES = ("_AllGather", "AllGather", "GatherLayer", "_AllReduce", "AllReduce")
_SELECTIONS = frozenset(("Index", "IndexSelect", "MaskedSelect"))
_REDUCTIONS = frozenset(("Sum", "Mean", "Var", "Std", "LinalgVectorNorm"))


def come_from_samples(edge: Edge) -> bool:
    """Whether the tensor depends on the batch, unlike a penalty on the weights."""
    waiting = [(edge, 0)]
    seen = set()
    while waiting:
        edge, depth = waiting.pop()
        node = edge[0]
        if node in seen:
            continue
        seen.add(node)
        if depth > _DEEPEST_PENALTY or _takes_data(edge):
            return True
        waiting += [(earlier, depth + 1) for earlier in inputs(node)]
    return False


def _takes_data(edge: Edge) -> bool:
    node = edge[0]
    name = operation(node)
    if name == "AccumulateGrad":
        return not isinstance(node.variable, nn.Parameter)
    if name in _HIDE_DATA or name in _HIDE_ANYTHING:
        return True
    differentiable = inputs(node)
    if len(differentiable) == len(node.next_functions) or not differentiable:
        return False
    # A constant of the weight's own shape is a factor or an anchor. Any other is data.
    return name not in _ELEMENTWISE or shape(differentiable[0]) != shape(edge)


def are_of_all_ranks(edge: Edge, rows: int | None) -> bool:
    """Whether the user has gathered them, so that this rank reduces the whole batch already."""
    has_own_rows = shape(edge)[:1] == (rows,)
    return not has_own_rows and any(operation(node).startswith(_COLLECTIVES) for node in upstream(edge, 2 * _NEAR))


def are_of_one_sample(edge: Edge) -> bool:
    """Whether they were cut from the batch as `output[i]` or `for row in output` does."""
    nodes = (node for node in upstream(edge, _NEAR) if operation(node) in ("Select", "Unbind"))
    return any(torch_compat.saved(node, "dim") == 0 for node in nodes)


def are_selected(edge: Edge) -> bool:
    return any(operation(node) in _SELECTIONS for node in upstream(edge, _NEAR))


def grow_with_the_batch(edge: Edge, rows: int | None, are_of_a_loss: bool) -> bool:
    """Whether there are more of them in a larger batch, unlike a vector of losses or some of the weights."""
    if operation(past_neutral(edge)[0]) == "CopySlices" or not _pass_through_layers(edge, rows):
        return False
    sizes = shape(edge)
    if are_of_a_loss or not rows or rows in sizes or (sizes and sizes[0] % rows == 0):
        return True
    return are_selected(edge) or are_of_one_sample(edge)


def _pass_through_layers(edge: Edge, rows: int | None) -> bool:
    """Whether they are an activation, and not a weight that has been indexed or multiplied by a constant matrix."""
    layer = [edge]
    for _ in range(_DEEPEST_PENALTY):
        for node, output in layer:
            name = operation(node)
            is_first_layer = name in ("Addmm", "Convolution") and node.next_functions[name == "Addmm"][0] is None
            if is_first_layer or name in _HIDE_ANYTHING or name.startswith(("Embedding", "NllLoss")):
                return True
            if name in ("Mm", "Mv", "Bmm", "Index", "UnsafeView", "Mul") and shape((node, output))[:1] == (rows,):
                return True
        layer = list(dict.fromkeys(earlier for node, _ in layer for earlier in inputs(node)))
    return bool(layer)


def compare_samples(edge: Edge, rows: int | None) -> bool:
    """Whether they come from the products of this rank's samples with each other, as in a contrastive loss."""
    for node in upstream(edge, _NEAR):
        is_square = operation(node) == "Mm" and shape((node, 0)) == (rows, rows)
        if is_square and len(inputs(node)) == 2 and all(map(come_from_samples, inputs(node))):
            return True
    return False


class Dependence(enum.Enum):
    """How items depend on reductions over the samples."""

    NONE = enum.auto()
    LINEAR = enum.auto()  # as a mean for each task does
    COUPLED = enum.auto()  # as a Dice score for each class does


def dependence_on_batch(edge: Edge, rows: int | None) -> Dependence:
    found = Dependence.NONE
    layer = [(edge, Dependence.LINEAR)]  # each tensor, with how the items depend on it
    for _ in range(2 * _NEAR):
        earlier = []
        for node, dependence in dict.fromkeys((past_neutral(edge)[0], dependence) for edge, dependence in layer):
            if _reduces_samples(node, rows):
                found = dependence
            elif operation(node) in _ELEMENTWISE or operation(node) in ("Sum", "Mean"):
                earlier += [(source, dependence if _is_linear(node) else Dependence.COUPLED) for source in inputs(node)]
            if found is Dependence.COUPLED:
                return found
        layer = earlier
    return found


def _is_linear(node: Node) -> bool:
    """A division by a count for each entry is not, because the counts are the batch's too."""
    name = operation(node)
    if name == "Div":
        divisor = None if torch_compat.is_recomputed(node, "other") else constant_operand(node)
        return divisor is not None and (not isinstance(divisor, Tensor) or divisor.numel() == 1)
    return name in ("Add", "Sub", "Rsub", "Neg", "Sum", "Mean") or (name == "Mul" and len(inputs(node)) == 1)


def _reduces_samples(node: Node, rows: int | None) -> bool:
    if operation(node) not in _REDUCTIONS or not rows or 0 not in reduced_dims(node):
        return False
    [source] = inputs(node)
    first, *others = shape(source) or (-1,)
    has_rows = first == rows or (first > 0 and first % rows == 0 and rows not in others)
    is_stacked = operation(past_neutral(source)[0]) == "Stack"
    return has_rows and not is_stacked and come_from_samples(source) and not are_of_all_ranks(source, rows)


def mask_of(edge: Edge) -> Tensor | None:
    """The constant that the items were last multiplied or chosen by. It is zero where an item does not count."""
    node, _ = past_neutral(edge)
    name = operation(node)
    if name == "Neg":
        return mask_of(inputs(node)[0])
    if any(torch_compat.is_recomputed(node, each) for each in ("self", "other", "condition", "mask", "target")):
        return None
    mask: Tensor | float | None = None
    if name == "Mul":
        mask = constant_operand(node)
    elif name == "Where" and len(inputs(node)) == 1:
        mask = torch_compat.saved(node, "condition") ^ (node.next_functions[0][0] is None)
    elif name == "MaskedFill":
        mask = ~torch_compat.saved(node, "mask")
    elif name in ("NllLoss", "NllLoss2D"):
        mask = torch_compat.saved(node, "target") != signed(torch_compat.saved(node, "ignore_index"))
    is_plain = type(mask) is Tensor and mask.layout == torch.strided and mask.ndim > 0
    return mask if isinstance(mask, Tensor) and is_plain else None


def number_counted(edge: Edge) -> Tensor | int:
    """How many of the items count, as far as a mask shows."""
    mask = mask_of(edge)
    return size(edge) if mask is None else mask.count_nonzero()


def share_that_counts(edge: Edge) -> Tensor | int:
    """For a mean. It is less than 1 where the items' mask has been divided by its own mean."""
    node, _ = past_neutral(edge)
    if operation(node) == "Div" and not torch_compat.is_recomputed(node, "other"):
        divisor = constant_operand(node)
        is_by_a_mean = isinstance(divisor, Tensor) and not divisor.ndim and mask_of(inputs(node)[0]) is not None
        return divisor.double() if isinstance(divisor, Tensor) and is_by_a_mean else 1
    mask = mask_of(edge)
    if mask is None or not mask.is_floating_point():
        return 1
    is_normalised = (mask.mean(dtype=torch.float32) - 1).abs() < 1e-3
    return torch.where(is_normalised, mask.count_nonzero().double() / max(1, mask.numel()), 1)
