"""Which parameters got a gradient on any rank. DDP and FSDP both go by it.

Note [Unused parameters]
A collective needs the same gradients from every rank, but a rank may not have used every parameter. Searching the graph
ahead of time costs a pass over it, and cannot see into reentrant checkpoints. So a rank sends zeros for each gradient
that it lacks. When the backward pass ends the ranks exchange one bitmap, and take the zeros back where none had one.
Sparse gradients travel by another collective than dense ones, so the ranks also tell each other which of theirs are,
and how many entries each has.
"""

import contextlib
import functools
import itertools
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.checksums import checksums
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control import ADVICE, Control
from lightning_lockstep.layout import is_sharded
from lightning_lockstep.replication.sparse import sparse_zeros
from lightning_lockstep.replication.state import broadcast_tensors

# In an optimizer's first steps all its gradients are compared, which finds edits in place of any kind.
_COMPARED_STEPS = 3


class Usage:
    """Tracks which of a module's parameters have gradients that the ranks have not averaged.

    It sees the gradients of whole parameters arrive, which are those that are not sharded. A frozen one counts once it
    is unfrozen. `on_first` is called for a gradient that finds `this_pass` empty.
    """

    def __init__(
        self, module: nn.Module, parameters: Mapping[str, nn.Parameter], on_first: Callable[[], object] = tuple
    ) -> None:
        self._module = module
        self._seen = {id(parameter) for parameter in module.parameters()}
        # All that can have a gradient, and the whole ones among them.
        self.parameters: dict[str, nn.Parameter] = {}
        self.whole: dict[str, nn.Parameter] = {}
        # The whole ones that got a gradient since the last averaging, and in the current backward pass.
        self.since_sync: set[str] = set()
        self.this_pass: set[str] = set()
        self.unspent: set[str] = set()  # those with an averaged gradient that no optimizer has stepped on
        self._bits: dict[str, int] = {}  # each one's bit in the bitmap
        self._used: set[str] = set()  # on any rank
        # Those that are sparse on some rank, with their number of sparse dimensions; None if another's is dense.
        self._sparse: dict[str, int | None] = {}
        self.sparse_entries: dict[str, list[int]] = {}  # of the same gradients, how many each rank has
        self._before_zeros: dict[str, Tensor | None] = {}  # the gradients to put back if no rank has a new one
        # The gradients that the ranks last averaged. None if none of the user's code has run since.
        self._averaged: dict[str, weakref.ref[Tensor]] | None = {}
        self.finds_edits = True
        self._steps: Counter[int] = Counter()  # of each optimizer, by the id of its first parameter
        self._edited: set[str] = set()  # their gradients were edited in place, differently on each rank
        self.noisy: set[str] = set()  # those of them that `assigned` has just found to have got noise
        self._random_state = b""  # as the gradients were averaged
        self._on_first = on_first
        self._hooks = contextlib.ExitStack()
        self.close = weakref.finalize(self, self._hooks.close)
        self._watch(parameters)

    def _watch(self, parameters: Mapping[str, nn.Parameter]) -> None:
        for name, parameter in parameters.items():
            if not (parameter.is_floating_point() or parameter.is_complex()):
                continue
            self.parameters[name] = parameter
            self._bits[name] = 1 << len(self._bits)
            if not is_sharded(parameter):
                self.whole[name] = parameter
                hook = functools.partial(_on_gradient, name, self._on_first, self.since_sync, self.this_pass)
                with trainable([parameter]):
                    self._hooks.callback(parameter.register_post_accumulate_grad_hook(hook).remove)

    def unsynced(self) -> dict[str, nn.Parameter]:
        """The whole parameters whose gradients have not been averaged. `zero_grad` may have dropped some since."""
        return {name: p for name, p in self.whole.items() if name in self.since_sync and p.grad is not None}

    def before_zeros(self, names: Iterable[str]) -> None:
        """Save the present gradients of parameters for which this rank is about to send zeros."""
        for name in names:
            if name not in self._before_zeros:
                gradient = self.parameters[name].grad
                self._before_zeros[name] = None if gradient is None else gradient.clone()

    def keep_zeros(self, name: str) -> None:
        """Do not take back a parameter's zeros, because a gradient is being added to them by another way."""
        self._before_zeros.pop(name, None)

    def agree(
        self,
        control: Control,
        call: str,
        used_here: Iterable[str],
        extra: object = None,
        advice: str = ADVICE,
        in_buckets: Set[str] = frozenset(),
    ) -> tuple[set[str], list[Any]]:
        """Return the parameters that any rank has used, and every rank's plain `extra`. It is a sync point.

        `in_buckets` are those that DDP's reducer averages, and that `to_average` will not be asked for.
        """
        used = set(used_here)
        everything = (1 << len(self._bits)) - 1
        mine = everything if len(used) == len(self._bits) else sum(map(self._bits.__getitem__, used))
        gradients = ((name, self.whole[name].grad) for name in self.whole.keys() - in_buckets)
        sparse = {name: _size_of_sparse(g) for name, g in gradients if g is not None and g.is_sparse}
        bitmaps, sparse_by_rank, extras = zip(*control.sync(call, (mine, sparse, extra), advice=advice), strict=True)
        self._sparse = self._find_sparse(bitmaps, sparse_by_rank) if any(sparse_by_rank) else {}
        self.sparse_entries = {
            name: [theirs[name][1] if name in theirs else 0 for theirs in sparse_by_rank] for name in self._sparse
        }
        anywhere = functools.reduce(operator.or_, bitmaps)
        self._used = used if anywhere == mine else {name for name, bit in self._bits.items() if anywhere & bit}
        self.unspent |= self._used
        return self._used, list(extras)

    def _find_sparse(
        self, bitmaps: Sequence[int], sparse_by_rank: Sequence[dict[str, tuple[int, int]]]
    ) -> dict[str, int | None]:
        """Find how the gradients that are sparse on any rank add up. One that is dense makes the sum dense."""
        found: dict[str, int | None] = {name: dims for theirs in sparse_by_rank for name, (dims, _) in theirs.items()}
        for bitmap, theirs in zip(bitmaps, sparse_by_rank, strict=True):
            for name in found.keys() - theirs.keys():
                if bitmap & self._bits[name]:
                    found[name] = None
        return found

    def to_average(self, used: Collection[str]) -> dict[str, nn.Parameter]:
        """Return the whole parameters among `used`, after `agree`. Each gradient is sparse on all ranks, or on none."""
        parameters = {name: parameter for name, parameter in self.whole.items() if name in used}
        for name in self._sparse.keys() & parameters.keys():
            parameter = parameters[name]
            sparse_dims = self._sparse[name]
            if parameter.grad is None and sparse_dims is not None:
                parameter.grad = sparse_zeros(parameter, sparse_dims)
            elif parameter.grad is not None and sparse_dims is None:
                parameter.grad = parameter.grad.to_dense()
        return parameters

    def take_back_zeros(self, used: Collection[str]) -> set[str]:
        """Put back the gradients that no rank has added to, and return their names. The collectives must be over."""
        unused = {name for name in self._before_zeros if name not in used}
        for name in unused:
            self.parameters[name].grad = self._before_zeros[name]
        self._before_zeros.clear()
        return unused

    def adopt_newcomers(self, parameters: Iterable[Tensor], context: ParallelContext) -> bool:
        """Take in those of `parameters` that joined the module after set-up, and return whether there were any.

        They get rank 0's values, and train whole.
        """
        unseen = set(map(id, parameters)) - self._seen
        if not unseen:
            return False
        self._seen |= unseen
        found = {name: p for name, p in self._module.named_parameters() if id(p) in unseen}
        if not found:
            return False
        context.control.sync("taking in " + ", ".join(f"{name} {tuple(p.shape)}" for name, p in found.items()))
        for parameter in found.values():
            broadcast_tensors([parameter], context.group(context.dims.model, parameter.device))
        context.warn_once(
            "newcomers",
            f"{next(iter(found))} was added to the model after set-up. All ranks take rank 0's values now and average "
            "its gradients, but each has used values of its own until here. Create it in __init__, setup or "
            "configure_model, and keep it frozen until it is needed.",
        )
        found = {f"{name} (late, {len(self._bits)})": parameter for name, parameter in found.items()}
        self._watch(found)
        self.since_sync.update(name for name, parameter in found.items() if parameter.grad is not None)
        return True

    def holds_any(self, parameters: Iterable[Tensor]) -> bool:
        return not self._seen.isdisjoint(map(id, parameters))

    def clear(self, may_be_edited: bool = True) -> None:
        """Record that the gradients have been averaged.

        `may_be_edited` says that the user's code runs before they are used, and so may assign others.
        """
        self.since_sync.clear()
        self.this_pass.clear()
        if not may_be_edited:
            self._averaged = None
            return
        self._random_state = self._read_random_state()
        # `autograd.grad` ends a pass too, and averages nothing.
        gradients = ((name, parameter.grad) for name, parameter in self.whole.items() if name in self._used)
        self._averaged = (self._averaged or {}) | {name: weakref.ref(g) for name, g in gradients if g is not None}

    def has_drawn_since_averaging(self) -> bool:
        """Whether the user has drawn random numbers. What they add to gradients is then noise, which a mean damps."""
        return self._read_random_state() != self._random_state

    def _read_random_state(self) -> bytes:
        states = [torch.get_rng_state()]
        for parameter in itertools.islice(self.parameters.values(), 1):
            if not parameter.is_cpu:
                states.append(torch.get_device_module(parameter.device).get_rng_state(parameter.device))
        return b"".join(state.numpy().tobytes() for state in states)

    def forget_averaged(self, parameters: Sequence[Tensor]) -> None:
        """Record that an optimizer has used their gradients. Any that no backward pass brings then is assigned."""
        used = set(map(id, parameters))
        self.unspent = {name for name in self.unspent if id(self.parameters[name]) not in used}
        self._steps.update(map(id, parameters[:1]))
        self._averaged = {name: ref for name, ref in (self._averaged or {}).items() if id(self.whole[name]) not in used}

    def assigned(self, parameters: Sequence[Tensor], control: Control) -> dict[str, nn.Parameter]:
        """Find those of `parameters` whose gradients the user has set or edited, to other values on each rank."""
        averaged = self._averaged
        self.noisy = set()
        if averaged is None or not parameters:
            return {}
        compares_all = self.finds_edits and self._steps[id(parameters[0])] < _COMPARED_STEPS
        stepping = set(map(id, parameters))
        gradients = {}
        in_place = set()
        for name, parameter in self.whole.items():
            if id(parameter) not in stepping:
                continue
            gradient = parameter.grad
            known = averaged.get(name)
            if gradient is None:
                continue
            if known is None or known() is not gradient:
                gradients[name] = gradient
                averaged[name] = weakref.ref(gradient)
            elif compares_all or name in self._edited:
                gradients[name] = gradient
                in_place.add(name)
        if not gradients:
            return {}
        mine = (dict(zip(gradients, checksums(gradients.values()), strict=True)), self.has_drawn_since_averaging())
        everyones, have_drawn = zip(*control.try_sync("comparing assigned gradients", mine) or [mine], strict=True)
        differing = {name: p for name, p in self.whole.items() if len({theirs.get(name) for theirs in everyones}) > 1}
        self._edited |= in_place & differing.keys()
        self.noisy = self._edited & differing.keys() if all(have_drawn) else set()
        return differing


def _size_of_sparse(gradient: Tensor) -> tuple[int, int]:
    """Its numbers of sparse dimensions and of entries."""
    indices, _ = torch_compat.sparse_entries(gradient)
    return indices.shape[0], indices.shape[1]


def _on_gradient(
    name: str, on_first: Callable[[], object], since_sync: set[str], this_pass: set[str], _: Tensor
) -> None:
    if not this_pass:
        on_first()
    since_sync.add(name)
    this_pass.add(name)


@contextlib.contextmanager
def trainable(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """Unfreeze the parameters for a while."""
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
