"""torch's list operations on any mixture of shards and whole tensors."""

import random

import torch
from torch import nn

from tests.support.platforms import everywhere
from tests.support.ranks import device
from tests.support.training import assert_like_one_process, shard

OPERATIONS = [
    lambda a, b, c: torch._foreach_lerp_(a, b, 0.3),
    lambda a, b, c: torch._foreach_add(a, b, alpha=2),
    lambda a, b, c: torch._foreach_copy_(a, b),
    lambda a, b, c: torch._foreach_mul_(a, [0.5 + index for index in range(len(a))]),
    lambda a, b, c: torch._foreach_mul(a, torch.tensor(3.0, device=device())),
    lambda a, b, c: torch._foreach_addcmul_(a, b, c, [0.1 * index for index in range(len(a))]),
    lambda a, b, c: [torch.stack(torch._foreach_norm(a))],
]


@everywhere
def test_any_mixture_gives_what_whole_tensors_give():
    def whole(tensor):
        return torch.tensor(tensor.tolist())

    @torch.no_grad()
    def work():
        dice, results = random.Random(0), []
        torch.manual_seed(0)
        for operation in OPERATIONS * 2:
            shapes = [[dice.randint(1, 5) for _ in range(dice.randint(1, 2))] for _ in range(dice.randint(1, 4))]
            module = nn.Module()
            module.lists = nn.ModuleList(nn.ParameterList(map(torch.randn, shapes)) for _ in range(3))
            kept_whole = [parameter for parameter in module.parameters() if dice.random() < 0.5]
            lists = [list(each) for each in shard(module, ignored_states=kept_whole).lists]
            results.append([whole(tensor) for tensor in (*operation(*lists), *lists[0])])
        return results

    assert_like_one_process(3, work, init=True)
