"""What `expert_parallel` adds to a plan of sharding. See Note [Resident experts]."""

from collections.abc import Mapping, Sequence

from torch import nn

from lightning_lockstep.experts.finding import find_experts, no_experts, refusal
from lightning_lockstep.sharding.plain import as_plain
from lightning_lockstep.sharding.running.experts import is_resident
from lightning_lockstep.sharding.setup.options import ShardingOptions

_PATCHED = "its forward method has been replaced. Do that in the router or the block, or leave the option out."
_NOT_ITS_OWN = (
    "its weights are kept whole, shared with another module, or sharded already. Leave it out of ignored_modules, "
    "ignored_states and fully_shard, or leave the option out."
)


def new_experts(root: nn.Module, options: ShardingOptions) -> dict[str, nn.Module]:
    """The experts that are to become resident, by their paths. An earlier call of `wrap` may have served others."""
    if not options.expert_parallel:
        return {}
    experts = {path: module for path, module in find_experts(root).items() if not is_resident(module)}
    for path, module in experts.items():
        with as_plain(module):
            if "forward" in vars(module):
                raise refusal(path, module, _PATCHED)
    return experts


def check_own_units(experts: Mapping[str, nn.Module], units: Mapping[nn.Module, Sequence[nn.Parameter]]) -> None:
    """Raise unless each module is planned as a unit that shards all of its parameters."""
    for path, module in experts.items():
        if set(units.get(module, ())) != set(module.parameters()):
            raise refusal(path, module, _NOT_ITS_OWN)


def check_has_resident_experts(root: nn.Module) -> None:
    if not any(map(is_resident, root.modules())):
        raise no_experts(root)
