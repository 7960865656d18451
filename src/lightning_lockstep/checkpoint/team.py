"""The ranks that save or load together: all of them, or one process alone."""

from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from lightning_lockstep.agreement import meet
from lightning_lockstep.checkpoint.format import CheckpointError
from lightning_lockstep.comm import CommStats, Group, LockstepError, current_world, name_ranks
from lightning_lockstep.comm.health import Health

T = TypeVar("T")


def alone() -> Group:
    return Group([0], 0, None, Health(), CommStats())


def assemble(call: str) -> Group:
    """Meet the other ranks, if there is a process group."""
    if not dist.is_initialized():
        return alone()
    meet(call)
    return current_world().control


def agree(team: Group, doing: str, action: Callable[[], T]) -> list[T]:
    """Every rank's picklable result. If the action raises on any rank, all raise.

    Unlike `agreement.together`, this works in any thread, and `except OSError` catches a full disk on every rank.
    """
    try:
        result = action()
    except LockstepError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            reason = str(error).removeprefix(f"[Errno {error.errno}] ")
            team.gather_objects((None, (error.errno, reason)))
            raise OSError(error.errno, f"{doing} failed. {reason}") from error
        team.gather_objects((None, (None, f"{type(error).__name__}: {error}")))
        raise
    reports = team.gather_objects((result, None))
    if failed := [rank for rank, (_, failure) in enumerate(reports) if failure]:
        number, reason = reports[failed[0]][1]
        message = f"{doing} failed on {name_ranks(failed)}. {reason}"
        raise OSError(number, message) if number else CheckpointError(message)
    return [result for result, _ in reports]


def together(team: Group, doing: str, action: Callable[[], T]) -> T:
    """Like `agree`, but the result stays on its rank."""
    results: list[T] = []
    agree(team, doing, lambda: results.append(action()))
    return results[0]
