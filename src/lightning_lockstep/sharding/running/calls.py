"""The record of the calls of a model's units: which are running, and in which order they usually come."""

import enum
import itertools
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from lightning_lockstep import torch_compat

if TYPE_CHECKING:
    from lightning_lockstep.sharding.running.unit import Unit

UNITS_ADVICE = (
    "The ranks may run different units, but all must make the same backward passes and steps, and have the same "
    "post-accumulate hooks. To skip a batch, return None from training_step, or skip it on every rank. In a step in "
    "which ranks part, use self.all_gather or the strategy's reduce in place of torch.distributed's own calls."
)
_FORWARD_PREFETCH = 2


class Purpose(enum.Enum):
    """What a call is for."""

    TRAINING = enum.auto()
    INFERENCE = enum.auto()  # without gradients; one rank may make it alone
    REENTRANT = enum.auto()  # without gradients, inside a reentrant checkpoint that will repeat it
    RECOMPUTATION = enum.auto()  # inside a backward pass

    @classmethod
    def now(cls) -> "Purpose":
        if torch_compat.in_backward():
            return cls.RECOMPUTATION
        if torch.is_grad_enabled():
            return cls.TRAINING
        return cls.REENTRANT if torch_compat.in_autograd_function() else cls.INFERENCE


@dataclass(eq=False)
class UnitCall:
    """One call of a unit. Its autograd nodes keep it alive, and it refers to them weakly."""

    unit: "Unit"
    purpose: Purpose
    # Its beginning and its end, numbered among those of the model's other calls.
    began: int
    ended: int = -1
    # The count of edits at the gather of the weights that it found there, or None if it found none.
    edits_of_found_weights: int | None = None
    # The node on its inputs, where FSDP2 reduces, and the one on its output. See Note [Exits].
    entry: "weakref.ref[object] | None" = None
    exit: "weakref.ref[object] | None" = None
    # Tokens have been sent to experts inside it. Only an outermost call keeps this.
    has_exchanged: bool = False

    @property
    def has_gradients(self) -> bool:
        return self.purpose in (Purpose.TRAINING, Purpose.RECOMPUTATION)


class Calls:
    """The calls of one model's units."""

    def __init__(self) -> None:
        self.running: list[UnitCall] = []  # the outermost first
        self._clock = itertools.count()
        self._successors: dict[Unit, Unit] = {}
        self._last_entered: Unit | None = None

    @property
    def may_be_alone(self) -> bool:
        """Whether the innermost call is one that the other ranks need not make."""
        return bool(self.running) and not self.running[-1].has_gradients

    def begin(self, unit: "Unit", purpose: Purpose) -> UnitCall:
        self.running.append(UnitCall(unit, purpose, began=next(self._clock)))
        return self.running[-1]

    def end(self) -> UnitCall:
        call = self.running.pop()
        call.ended = next(self._clock)
        return call

    def is_running(self, unit: "Unit") -> bool:
        return any(call.unit is unit for call in self.running)

    def note_exchange(self) -> bool:
        """Note that tokens are sent to experts, and return whether they are the first of this forward pass."""
        if not self.running:
            return True
        outermost = self.running[0]
        is_first = not outermost.has_exchanged
        outermost.has_exchanged = True
        return is_first

    def learn_order(self, unit: "Unit", is_root: bool) -> list["Unit"]:
        """Note that a unit with parameters begins to train. Returns those that followed it the last time."""
        if self._last_entered is not None and unit is not self._last_entered and not is_root:
            self._successors[self._last_entered] = unit
        self._last_entered = unit
        ahead: list[Unit] = []
        while len(ahead) < _FORWARD_PREFETCH and unit in self._successors:
            unit = self._successors[unit]
            ahead.append(unit)
        return ahead

    def end_step(self) -> None:
        """Forget which unit ran last, so that the next one to run follows no other."""
        self._last_entered = None
