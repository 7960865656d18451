"""Finds out whether a block can be split, and refuses it by name if not.

Note [Checking a block]
A block can be split if only its attention relates tokens to each other, and if nothing in it depends on where its
input begins or ends. So attention is replaced by a stand-in that works token by token, and the block runs on some
tokens at once and then piece by piece. Outputs and gradients must agree, and attention must get the same mask.

Some blocks change only from a certain length on. So what attention is given is also compared at the real length.

Each rank does that alone, at the block's first call, when its real arguments are known. It holds one block's weights.
"""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import nn
from torch.nn import functional as F

from lightning_lockstep.comm import LockstepError
from lightning_lockstep.layers.isolation import TRIES, Differs, isolated
from lightning_lockstep.layers.tokens.arguments import Arguments, Roles, guess_roles, tensors_by_keys
from lightning_lockstep.layers.tokens.attention import attending_by
from lightning_lockstep.layers.tokens.exchange import Division
from lightning_lockstep.layers.tokens.trial import BlockTrial
from lightning_lockstep.patches import Patches
from lightning_lockstep.sharding.setup.mesh import divisors
from lightning_lockstep.trees import Keys

T = TypeVar("T")

_REFUSAL = (
    "context_parallel_size={ranks} cannot split {name}: {cause}. A block must take (batch, tokens, width), get its "
    "positions and masks as arguments, and relate tokens only in torch.nn.functional.scaled_dot_product_attention. "
    "In Transformers that is attn_implementation='sdpa', if the model has it. Or leave context_parallel_size out."
)
_HEADS = "context_parallel_size={ranks} does not divide the {heads} attention heads of {name}. Choose one of {sizes}."


def refusal(name: str, ranks: int, cause: str) -> ValueError:
    return ValueError(_REFUSAL.format(ranks=ranks, name=name, cause=cause))


def check_block(block: nn.Module, name: str, arguments: Arguments, hidden: Keys, ranks: int) -> Roles:
    """Find the roles with which the block can be split between `ranks`, or raise a ValueError that names it."""
    device = tensors_by_keys(arguments)[hidden].device

    def find_roles(is_exact: bool) -> Roles | Exception:
        guesses = ((seed, roles) for seed in range(TRIES) for roles in guess_roles(arguments, hidden))
        trials = (BlockTrial(block, arguments, hidden, *guess, is_exact=is_exact) for guess in guesses)
        with _isolated(block, device, is_exact):
            return _first_success(trials, BlockTrial.find_roles)

    found = find_roles(is_exact=True)
    if isinstance(found, Exception) and not isinstance(found, Differs):  # it may have kernels only for 16 bits
        found = find_roles(is_exact=False)
    if isinstance(found, Exception):
        raise _refusal_for(found, name, ranks)
    check_heads(name, ranks, found.heads)
    return found


def check_length(
    block: nn.Module, name: str, arguments: Arguments, hidden: Keys, roles: Roles, division: Division
) -> None:
    """Raise a ValueError if attention gets other inputs for the last rank's tokens than it would for all at once."""
    trials = (BlockTrial(block, arguments, hidden, seed, roles.arguments, is_exact=False) for seed in range(TRIES))
    last = division._replace(rank=division.ranks - 1)
    with _isolated(block, tensors_by_keys(arguments)[hidden].device, is_exact=False), torch.no_grad():
        failure = _first_success(trials, lambda trial: trial.compare_attention(last, calls=len(roles.heads)))
    if failure is not None:
        raise _refusal_for(failure, name, division.ranks)


def check_heads(name: str, ranks: int, heads: Sequence[int]) -> None:
    common = math.gcd(*heads)
    if common % ranks:
        sizes = ", ".join(map(str, divisors(common)))
        raise ValueError(_HEADS.format(ranks=ranks, heads=common, name=name, sizes=sizes))


def _first_success(trials: Iterator[BlockTrial], run: Callable[[BlockTrial], T]) -> T | Exception:
    """The result of the first trial that passes, or else the first failure."""
    failures = []
    for trial in trials:
        try:
            with attending_by(trial.attend):
                # Transformers collects its layers' outputs through a context variable.
                return contextvars.Context().run(run, trial)
        except (LockstepError, torch.OutOfMemoryError):
            raise
        except Exception as failure:
            failures.append(failure.with_traceback(None))
    return failures[0]


def _refusal_for(failure: Exception, name: str, ranks: int) -> ValueError:
    cause = str(failure) if isinstance(failure, Differs) else f"on a part of the tokens it raises {failure!r:.300}"
    return refusal(name, ranks, cause)


@contextlib.contextmanager
def _isolated(block: nn.Module, device: torch.device, is_exact: bool) -> Iterator[None]:
    """Isolate the block, and switch its dropout off."""
    with isolated(block, device, is_exact), Patches() as patches:
        patches.set(F, "dropout", lambda input, *_, **__: input)
        yield
