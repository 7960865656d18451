"""The collectives that a rank can be asked to take part in, and which of several comes first. See Note [Requests]."""

import weakref
from collections.abc import Callable, Sequence
from typing import Protocol


class Service(Protocol):
    number: int

    @property
    def serve(self) -> Callable[..., None]:
        """Takes this rank's part in the collective that another rank asked for, with the arguments of that call."""


class Services:
    """The living services, by their numbers.

    Of several requests, the one that a pass needs earlier is served first. A rank that has skipped a unit then waits
    for the others, and they go on together. Any order would give the same result, but more collectives.
    """

    def __init__(self) -> None:
        self.next_number = 0
        self.by_number: weakref.WeakValueDictionary[int, Service] = weakref.WeakValueDictionary()
        self._turns: dict[int, int] = {}
        self._served: dict[int, None] = {}  # since the last sync point, in the order of their last requests

    @property
    def has_sharded_a_model(self) -> bool:
        return self.next_number > 0

    def add(self, services: Sequence[Service], first_number: int) -> None:
        """Number services in the order in which a pass most likely needs them."""
        self.next_number = first_number + len(services)
        for number, service in enumerate(services, first_number):
            service.number = number
            self.by_number[number] = service

    def turn_of(self, number: int) -> int:
        return self._turns.get(number, number)

    def note_served(self, number: int) -> None:
        self._served.pop(number, None)
        self._served[number] = None

    def learn_order(self) -> None:
        """Deal the turns of the services that were served out among them again, in the order in which they were."""
        if self._served:
            turns = sorted(map(self.turn_of, self._served))
            self._turns.update(zip(self._served, turns, strict=True))
            self._served.clear()
