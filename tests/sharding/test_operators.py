"""Any torch function on sharded tensors, with uneven and empty shards, against the same on whole ones."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lightning_lockstep as lockstep
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.sharding.tensors.operators import OperatorKind, operator_of
from tests.support.platforms import everywhere
from tests.support.ranks import device, run_ranks
from tests.support.training import assert_like_one_process, shard


@torch.library.custom_op("lockstep_tests::step", mutates_args=["weight", "state"])
def custom_step(gradient: torch.Tensor, weight: torch.Tensor, state: torch.Tensor) -> None:
    state.add_(gradient.flip(0))
    weight.sub_(state / state.norm())


LOCAL = [
    lambda a, b, c: a.addcmul_(b, c, value=0.5),
    lambda a, b, c: torch.lerp(a, b, 0.3, out=c),
    lambda a, b, c: torch.where(a > 0, b, 1 - c).abs() ** 0.5,
    lambda a, b, c: a.masked_fill_(b < 0, 2).clamp_(-1, 1.5),
    lambda a, b, c: a.detach().double().clone().sign() + torch.ones_like(b),
    lambda a, b, c: F.relu(a, inplace=True),
    lambda a, b, c: (a.copy_(b), b.zero_(), nn.init.constant_(c, 3)),
    lambda a, b, c: torch.tensor([a.numel(), *a.size(), a.is_contiguous()]),
]
OTHERS = [
    lambda a, b, c: (a.sum(), a.mean(), a.max(), a.amin(0), a.mean(-1), a.sum(0), (a > 9).any()),
    lambda a, b, c: (a.norm(), a.norm(float("inf")), a.norm(dim=-1), a.norm("nuc"), torch.linalg.vector_norm(a, 1)),
    lambda a, b, c: (a.std(), a.argmax(), a.median(), a.cumsum(0), a.sort(0).values, a.softmax(0)),
    lambda a, b, c: (a.flatten(), a.view(-1), a.T @ b, a.t() * b.t(), torch.cat([a, b]), torch.stack([a, b])),
    lambda a, b, c: (a * b.sum(0), a - b.mean(1, keepdim=True), a.T + b[:, 0], F.normalize(a, dim=0)),
    lambda a, b, c: (torch.tensor([torch.equal(a, b), torch.allclose(a, a), bool(a[:1, :1])]), *torch.where(a > 0)),
    lambda a, b, c: (a.tril_(), b.cumsum_(0), c.index_fill_(0, torch.tensor([0], device=device()), 7)),
    lambda a, b, c: (a.add_(b[0]), b.mul_(c.sum(1, keepdim=True)), c.addmm_(a, b.T @ b)),
    lambda a, b, c: (torch.cumsum(a, 0, out=b), torch.mul(a[0], 2, out=c[0])),
    lambda a, b, c: (a.view(-1).add_(1), [row.mul_(index) for index, row in enumerate(b)], c.T[0].zero_())[0],
    lambda a, b, c: custom_step(a, b, c) or (),
    lambda a, b, c: torch.ops.lockstep_tests.step(a, state=c, weight=b) or (),
]


def three_matrices(rows, columns):
    module = nn.Module()
    module.matrices = nn.ParameterList(torch.randn(rows, columns) for _ in range(3))
    return shard(module)


@everywhere
def test_results_and_writes_are_those_of_whole_tensors():
    @torch.no_grad()
    def work():
        dice, results = random.Random(0), []
        torch.manual_seed(0)
        for operation in LOCAL + OTHERS:
            for rows in (dice.choice([1, 2, 4]), dice.choice([3, 5, 7])):  # with an empty shard, and without
                matrices = list((module := three_matrices(rows, dice.randint(1, 4))).matrices)
                result = operation(*matrices)
                tensors = (*(result if isinstance(result, tuple) else [result]), *module.matrices)
                results.append([torch.tensor(tensor.tolist()) for tensor in tensors])
        return results

    assert_like_one_process(3, work, init=True, atol=1e-4)


def test_pointwise_operations_and_conversions_send_nothing():
    @torch.no_grad()
    def work():
        module, stats = three_matrices(4, 2), ParallelContext.current().world.stats
        stats.reset()
        for operation in LOCAL:
            operation(*module.matrices)
        return stats.bytes

    assert run_ranks(3, work) == [0] * 3


def test_an_operations_own_error_comes_through():
    @torch.no_grad()
    def work():
        a, b, _ = (module := three_matrices(4, 2)).matrices
        with pytest.raises(RuntimeError, match="not implemented for 'Float'"):
            torch.bitwise_and(a, b)
        with pytest.raises(RuntimeError, match="would change the shape"):
            torch.cat([a, a], out=b)
        with lockstep.summon_full_params(module):
            assert module.matrices[1].shape == (4, 2)

    run_ranks(2, work)


@pytest.mark.parametrize(
    ("function", "kind", "writes"),
    [
        (torch.Tensor.addcdiv_, OperatorKind.POINTWISE, {0}),
        (torch.Tensor.normal_, OperatorKind.WHOLE, {0}),
        (torch.sort, OperatorKind.WHOLE, set()),
        (torch.Tensor.new_zeros, OperatorKind.NEW, set()),
        (torch.randn_like, OperatorKind.RANDOM_LIKE, set()),
        (torch.Tensor.to, OperatorKind.CONVERSION, set()),
        (torch.Tensor.record_stream, OperatorKind.METADATA, set()),
        (torch._fused_sgd_, OperatorKind.LISTS, {0, 1, 2}),
        (torch.ops.lockstep_tests.step.default, OperatorKind.WHOLE, {1, 2}),
    ],
)
def test_schemas_and_tags_are_read(function, kind, writes):
    operator = operator_of(function)
    assert (operator.kind, {place for place, _ in operator.writes}) == (kind, writes)
