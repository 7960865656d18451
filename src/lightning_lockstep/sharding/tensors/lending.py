"""The service by which one rank gets the others' rows of a tensor that is no parameter. See Note [Origins]."""

from typing import NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control import Call
from lightning_lockstep.sharding.tensors.origins import Origin, note_gradient, origin_of, with_key
from lightning_lockstep.sharding.tensors.whole import gather_whole


class _Wish(NamedTuple):
    """Names a tensor to the other ranks."""

    key: int
    is_gradient: bool
    stamp: int
    # Its place among the tensors with that stamp, and their number.
    place: int
    among: int

    def find(self) -> DTensor | None:
        """This rank's tensor of that name."""
        alike = _with_stamp(self.key, self.is_gradient, self.stamp)
        return alike[self.place] if len(alike) == self.among else None


def _with_stamp(key: int, is_gradient: bool, stamp: int) -> list[DTensor]:
    """This rank's tensors that have the stamp, the oldest first. A gradient has the key of its parameter."""
    alike = []
    for member in with_key(key):
        tensor: Tensor | None = member.tensor()
        origin: Origin | None = member
        if is_gradient and tensor is not None:
            tensor = _gradient_of(tensor)
            origin = None if tensor is None else origin_of(tensor)
        if isinstance(tensor, DTensor) and origin is not None and origin.stamp(tensor) == stamp:
            alike.append(tensor)
    return alike


def _gradient_of(parameter: Tensor) -> Tensor | None:
    """A rank may serve from inside an operation of its own, where reading `.grad` gives it no origin."""
    gradient = parameter.grad
    if gradient is not None:
        note_gradient(gradient, parameter)
    return gradient


class Lender:
    """One serves all sharded models, because an optimizer's state or a copy may outlive its model."""

    number = -1  # `Control` gives it one with each model

    def borrow(self, origin: Origin) -> Tensor:
        """Gather a tensor for this rank alone."""
        wish = _wish_for(origin)
        whole = None
        if wish is not None:
            ParallelContext.current().control.announce(Call("gathering a tensor for one rank", self.number, alone=True))
            whole = self._exchange(wish)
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


def _wish_for(origin: Origin) -> _Wish | None:
    """None if this rank itself no longer has the tensor."""
    tensor = origin.tensor()
    if tensor is None:
        return None
    stamp = origin.stamp(tensor)
    alike = _with_stamp(origin.key, origin.is_gradient, stamp)
    place = next((index for index, each in enumerate(alike) if each is tensor), None)
    return None if place is None else _Wish(origin.key, origin.is_gradient, stamp, place, len(alike))


def _describe_missing_rows(origin: Origin) -> str:
    if origin.is_gradient:
        return (
            f"This rank alone reads {origin.name}, which is sharded and has been cleared or changed on another rank. "
            "Read it before zero_grad, or call the strategy's barrier() on all ranks after reading it."
        )
    return (
        f"This rank reads or saves a tensor that was made from {origin.name}, and holds only its own rows of it. The "
        "other ranks lack the rest: they have not made such a copy, or made or edited it at other steps, or keep "
        "another number of equal ones. Make and edit copies alike on every rank, or take a whole one inside "
        "lockstep.summon_full_params."
    )


lender = Lender()
