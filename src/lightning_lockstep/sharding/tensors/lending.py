"""The service by which one rank gets the others' rows of a tensor that is no parameter. See Note [Origins]."""

from typing import NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control import Call
from lightning_lockstep.sharding.tensors.origins import Origin, origin_of, with_key
from lightning_lockstep.sharding.tensors.whole import gather_whole


class _Wish(NamedTuple):
    """Names a tensor to the other ranks."""

    key: bytes
    # Its place among the tensors with that key, and their number.
    place: int
    among: int
    is_gradient: bool
    edit_count: int

    def find(self) -> DTensor | None:
        """This rank's tensor of that name, if it has been edited as often."""
        family = with_key(self.key)
        tensor = family[self.place].tensor() if len(family) == self.among else None
        if tensor is not None and self.is_gradient:
            tensor = tensor.grad  # type: ignore[assignment]
        if tensor is None:
            return None
        origin = origin_of(tensor) if self.is_gradient else family[self.place]
        return tensor if (origin.edit_count if origin else 0) == self.edit_count else None


class Lender:
    """One serves all sharded models, because an optimizer's state or a copy may outlive its model."""

    number = -1  # `Control` gives it one with each model

    def borrow(self, origin: Origin) -> Tensor:
        """Gather a tensor for this rank alone."""
        family = with_key(origin.key)
        place = next((index for index, each in enumerate(family) if _is_found_through(origin, each)), None)
        whole = None
        if place is not None and origin.tensor() is not None:
            ParallelContext.current().control.announce(Call("gathering a tensor for one rank", self.number, alone=True))
            whole = self._exchange(_Wish(origin.key, place, len(family), origin.is_gradient, origin.edit_count))
        if whole is None:
            raise RuntimeError(_describe_missing_rows(origin))
        return whole

    def serve(self) -> None:
        self._exchange(None)

    def _exchange(self, mine: _Wish | None) -> Tensor | None:
        """Gather each tensor that a rank has asked for and that all have. Returns this rank's."""
        channel = ParallelContext.current().world.channel
        result = None
        for wish in dict.fromkeys(filter(None, channel.gather_objects(mine))):
            tensor = wish.find()
            if all(channel.gather_objects(tensor is not None)):
                assert tensor is not None
                whole = gather_whole(tensor)
                if wish == mine:
                    result = whole
        return result


def _is_found_through(origin: Origin, member: Origin) -> bool:
    """Whether `member` is the origin itself, or the parameter whose gradient it is."""
    return member.service is origin.service if origin.is_gradient else member is origin


def _describe_missing_rows(origin: Origin) -> str:
    if origin.is_gradient:
        return (
            f"This rank alone reads {origin.name}, which is sharded and has been cleared or changed on another rank. "
            "Read it before the optimizer's step, or call the strategy's barrier() on all ranks after reading it."
        )
    return (
        f"This rank alone reads or saves a tensor that was made from {origin.name}. It holds only its own rows of it, "
        "and the other ranks have not made and updated theirs. Make and update such copies on every rank, or take a "
        "whole one inside lockstep.summon_full_params."
    )


lender = Lender()
