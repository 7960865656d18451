"""torch's process groups for parts of the ranks."""

from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_lockstep import torch_compat

# A division of all ranks into groups.
Partition = tuple[tuple[int, ...], ...]


class ProcessGroups:
    """Makes each process group once. It lasts as long as torch's default group, and so may serve several runs."""

    def __init__(self) -> None:
        self._made: dict[tuple[Partition, str, timedelta], dist.ProcessGroup] = {}
        # The devices on which the default group has been seen to work.
        self.tried_devices: set[torch.device] = set()

    def split(self, partition: Partition, timeout: timedelta, purpose: str = "") -> dist.ProcessGroup:
        """The process group of the ranks that `partition` puts this one with. Every rank calls it.

        Each `purpose` has groups of its own, so that its traffic need not take turns with another's.
        """
        assert dist.group.WORLD is not None
        if len(partition) == 1:
            return dist.group.WORLD
        key = (partition, purpose, timeout)
        if key not in self._made:
            self._made[key] = _split([list(group) for group in partition], dist.group.WORLD, timeout)
        return self._made[key]


def _split(partition: list[list[int]], everyone: dist.ProcessGroup, timeout: timedelta) -> dist.ProcessGroup:
    group: dist.ProcessGroup | None
    if torch_compat.is_split_for_subgroups(everyone):
        # Each `new_group` would be a split of its own, which all ranks wait for.
        group = dist.split_group(everyone, partition, timeout)
    else:
        # Here a rank passes over the other groups without any traffic.
        group, _ = dist.new_subgroups_by_enumeration(partition, timeout=timeout)
    assert group is not None
    return group
