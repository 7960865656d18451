"""Makes an exception on one rank an exception on all."""

import errno
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from lightning_lockstep.comm.health import LockstepError, name_ranks

T = TypeVar("T")

# The clients of object stores raise these without a number.
_ERROR_NUMBERS: dict[type, int] = {FileNotFoundError: errno.ENOENT, PermissionError: errno.EACCES}


class _Outcome(NamedTuple):
    result: Any = None
    failure: str | None = None
    error_number: int | None = None


def results_of_all(
    gather: Callable[[Any], list[Any]], doing: str, action: Callable[[], T], error_type: type[Exception]
) -> list[T]:
    """Run an action on every rank, and return each rank's result. If it raises on any rank, all raise.

    `gather` exchanges one value between the ranks. An OSError is one on all ranks, so that `except OSError` catches a
    full disk everywhere. Any other exception is an `error_type` on the ranks that did not raise it.
    """
    try:
        result = action()
    except LockstepError:  # the ranks cannot talk any more
        raise
    except OSError as error:
        number = error.errno or _ERROR_NUMBERS.get(type(error), errno.EIO)
        reason = str(error).removeprefix(f"[Errno {number}] ")
        gather(_Outcome(failure=reason, error_number=number))
        raise OSError(number, f"{doing} failed. {reason}") from error
    except Exception as error:
        gather(_Outcome(failure=f"{type(error).__name__}: {error}"))
        raise
    outcomes: list[_Outcome] = gather(_Outcome(result))
    failed = [rank for rank, outcome in enumerate(outcomes) if outcome.failure is not None]
    if not failed:
        return [outcome.result for outcome in outcomes]
    first = outcomes[failed[0]]
    message = f"{doing} failed on {name_ranks(failed)}. {first.failure}"
    raise error_type(message) if first.error_number is None else OSError(first.error_number, message)


def own_result(
    gather: Callable[[Any], list[Any]], doing: str, action: Callable[[], T], error_type: type[Exception]
) -> T:
    """Like `results_of_all`, but each result stays on its rank."""
    results: list[T] = []
    results_of_all(gather, doing, lambda: results.append(action()), error_type)
    return results[0]
