"""Any write to a sharded tensor reaches the shards, or raises."""

import contextlib
import copy
import ctypes
import random
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_lockstep import LockstepError
from lightning_lockstep.torch_compat import local_tensor
from tests.support.platforms import everywhere, on
from tests.support.ranks import device, run_ranks
from tests.support.training import Net, assert_like_one_process, batches, seeded, shard, weights

# They end the process, need another device, or change no values.
SKIPPED = ("share_memory_", "requires_grad_", "detach_", "rename_", "_fix_weakref", "empty", "record_stream")
# torch drops the `out` of this deprecated function before it calls a tensor subclass.
SKIPPED += ("chain_matmul",)
OPERANDS = ["", "b", "bc", "s", "bs", "ss", "w", "d", "di", "dib", "ms", "bcs"]


def writing_calls():
    """Each by its name. It takes the tensors and the operands' values."""
    calls = {}
    for name in sorted(dir(torch.Tensor)):
        if (name.endswith("_") and not name.startswith("_")) or name in [f"__i{op}__" for op in OPERATORS]:
            calls[name] = lambda a, rest, name=name: getattr(a, name)(*rest)
            calls[f"a view's {name}"] = lambda a, rest, name=name: getattr(a.view(a.shape), name)(*rest)
    for name in sorted(dir(torch)):
        overloads = getattr(getattr(torch.ops.aten, name, None), "overloads", tuple)()
        if name.startswith("_foreach_") and name.endswith("_"):
            calls[name] = lambda a, rest, name=name: getattr(torch, name)([a], *map(listed, rest))
        elif not name.startswith("_") and any("out" in overload for overload in overloads):
            calls[f"{name}(out=)"] = lambda a, rest, name=name: getattr(torch, name)(*rest, out=a)
    return {name: call for name, call in calls.items() if not any(word in name for word in SKIPPED)}


OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "pow", "mod")


def listed(value):
    return [value] if isinstance(value, torch.Tensor) else value


def operands(letters, b, c):
    whole = torch.full(b.shape, 0.5, device=device())
    values = {"b": b, "c": c, "s": 0.5, "w": whole, "d": 0, "m": whole.cumsum(0) > 0.7}
    values["i"] = torch.arange(len(b), device=device()).flip(0)
    return [values[letter] for letter in letters]


@pytest.mark.slow
@on("cpu", "native")
@pytest.mark.parametrize("part", [0, *(pytest.param(part, marks=pytest.mark.slow) for part in range(1, 16))])
def test_every_writing_operator_of_torch(part):
    @torch.no_grad()
    def work():
        warnings.simplefilter("ignore")
        dice, module, reached, refused = random.Random(part), nn.Module(), [], []
        module.sets = nn.ModuleList(nn.ParameterList(torch.ones(rows, rows) for _ in "abc") for rows in (1, 2, 4, 5))
        shard(module)
        for name, call in list(writing_calls().items())[part::16]:
            for letters in OPERANDS:
                sharded = list(dice.choice(module.sets))
                torch.manual_seed(seed := dice.randrange(1000))
                before = [torch.rand(tensor.shape) for tensor in sharded]
                whole = [tensor.clone() for tensor in before]
                try:
                    torch.manual_seed(seed)
                    call(whole[0], operands(letters, *whole[1:]))
                except Exception:
                    continue  # these operands do not suit it
                for tensor, values in zip(sharded, before, strict=True):
                    tensor.copy_(values)
                try:
                    torch.manual_seed(seed)
                    call(sharded[0], operands(letters, *sharded[1:]))
                except RuntimeError as error:
                    is_torchs = isinstance(error, NotImplementedError) or name.endswith("set_")  # it hides `set_`
                    assert "shape" in str(error) or is_torchs, (name, letters)
                    refused.append(name)
                    continue
                if name.startswith("a view") and torch.equal(whole[0], before[0]):
                    continue
                for tensor, expected in zip(sharded, whole, strict=True):
                    found = torch.tensor(tensor.tolist())
                    torch.testing.assert_close(found, expected, equal_nan=True, msg=f"{name} with {letters!r}")
                reached.append(name)
        return len(set(reached)), len(set(refused) - set(reached))

    for reached, only_refused in run_ranks(3, work):
        assert reached > 15 and only_refused < reached / 4


def through_two_views(a):
    first, last = a.detach()[0], a.detach()[-1]
    first.add_(1)
    a.detach().mul_(2)
    last.add_(first)
    first.neg_()


@everywhere
def test_writes_that_no_schema_tells_of():
    writes = [
        through_two_views,
        lambda a: a[0].data.zero_(),
        lambda a: a.T.detach()[1].fill_(3),
        lambda a: a.view(-1).data[::2].mul_(5),
        lambda a: torch.broadcast_tensors(torch.ones((), device=device()), a.detach())[1].add_(1),
        lambda a: torch.mul(a.detach(), 2, out=a.detach()[:]),
        lambda a: F.embedding(torch.arange(2, device=device()), a, max_norm=0.1),
        lambda a: copy.deepcopy(a.detach()[0]).zero_(),
    ]

    def work():
        module = shard(seeded(nn.ParameterList, [torch.arange(8.0).view(4, 2) for _ in writes]))
        for write, parameter in zip(writes, module, strict=True):
            write(parameter)
        return [torch.tensor(parameter.tolist()) for parameter in module]

    assert_like_one_process(3, work, init=True)


@everywhere
def test_weights_that_are_swapped_through_data_come_back():
    def swap(layer, *args):
        for parameter in layer.parameters():
            other = parameter.data * 0.5
            for _ in range(2):
                parameter.data, other = other, parameter.data

    def work():
        swap(net := shard(seeded(Net)).to(device()))
        net.blocks[0].up.register_forward_pre_hook(swap)
        net(torch.ones(1, 4, device=device()))
        return weights(net)

    assert_like_one_process(2, work, init=True)


def test_a_write_that_cannot_reach_the_shards_raises():
    @torch.no_grad()
    def work():
        layer = shard(nn.Linear(4, 4))  # it must live on all ranks for as long as any reads its weight
        weight = layer.weight
        for write in (weight.t_, lambda: weight.resize_(2, 8)):
            with pytest.raises(RuntimeError, match="the shape or the storage"):
                write()
        for array in (weight.detach().numpy(), weight.detach()[0].numpy()):
            with pytest.raises(ValueError, match="read-only"):
                array[0] = 1
        with pytest.raises(RuntimeError, match="one write would be lost"):
            torch._fused_sgd_(
                [weight],
                [torch.ones_like(weight)],
                [torch.zeros(4, 4)],
                weight_decay=0,
                momentum=0.9,
                lr=1,
                dampening=0,
                nesterov=False,
                maximize=False,
                is_first_step=False,
            )

    run_ranks(2, work)


@pytest.mark.parametrize(("reaches", "rate", "stops"), [(False, 0.1, True), (False, 0, False), (True, 1e-6, False)])
def test_an_optimizer_that_changes_nothing_stops_every_rank(reaches, rate, stops):
    class Raw(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                target = local_tensor(parameter) if reaches else parameter.flatten()
                new = target - rate
                ctypes.memmove(target.data_ptr(), new.data_ptr(), new.nbytes)

    def work():
        optimizer = Raw((net := shard(seeded(Net))).parameters(), {"lr": rate})
        with pytest.raises(LockstepError, match="NOTHING IS TRAINING") if stops else contextlib.nullcontext():
            for inputs, *_ in batches():
                net(inputs).sum().backward()
                optimizer.step()

    run_ranks(2, work)
