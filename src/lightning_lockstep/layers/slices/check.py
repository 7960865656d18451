"""Finds out whether a plan gives a scope's own outputs and gradients, and refuses it by name if not.

The scope runs whole and then split, on a short batch of noise and on copies of its weights. That happens at its first
call, when its real arguments are known, and before any update.
"""

import contextlib
import contextvars
import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import LockstepError
from lightning_lockstep.layers import isolation
from lightning_lockstep.layers.isolation import SHORT, TRIES, Differs
from lightning_lockstep.layers.slices.exchange import LayerRanks
from lightning_lockstep.layers.slices.plans import Scope, is_transposed
from lightning_lockstep.layers.slices.styles import split_scope
from lightning_lockstep.layers.tokens.arguments import (
    TOKEN_AXIS,
    Arguments,
    Role,
    guess_roles,
    keys_of_hidden_states,
    map_by_keys,
    tensors_by_keys,
)
from lightning_lockstep.patches import Patches
from lightning_lockstep.sharding.caches import caches_in, is_empty_for
from lightning_lockstep.sharding.plain import as_plain
from lightning_lockstep.sharding.running.weights import parameter_of
from lightning_lockstep.sharding.undoing import undoing_edits_of
from lightning_lockstep.trees import Keys, dotted

_MOST_GUESSES = 4
_REFUSAL = "tensor_parallel_size={size} cannot split {name} by this plan: when it is split, {cause}"
_OF_SHAPES = (
    "Between a 'colwise' layer and its 'rowwise' one a rank has only some heads, so reshape with -1 for their number. "
    "A fused layer, such as one for queries, keys and values, needs 'colwise_gather_output', with "
    "'rowwise_split_input' after it."
)
_OF_CACHES = "A split block cannot read keys and values that it has not made, as in prefix tuning."
_OF_MIXING = (
    "Between a 'colwise' layer and its 'rowwise' one a rank has only some features, so code there must treat each "
    "feature or head by itself. For a fused layer, or one that a norm over all features follows, use "
    "'colwise_gather_output', with 'rowwise_split_input' after it."
)
_OF_PARAMETERS = (
    "If its layer lies between a 'colwise' layer and its 'rowwise' one, give it that style, as in "
    "tensor_parallel_plan=model.tp_plan | {{{pattern!r}: 'replicated_with_grad_allreduce'}}."
)
_UNCHECKED = "Tensor parallelism could not check {name}, which raises {failure!r:.300} even when it is whole."
_RESULTS = ("its output {}", "the gradient of {}", "its buffer {}")
_FATAL = (LockstepError, torch.OutOfMemoryError)


class _Result(NamedTuple):
    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]
    buffers: dict[str, Tensor]


class _FailsWhole(Exception):
    """The scope raises on all arguments that were tried, although nothing is split."""


def check_scope(scope: Scope, arguments: Arguments, ranks: LayerRanks) -> bool:
    """Raise a ValueError unless the scope computes the same when it is split. All of the `ranks` call it.

    It returns whether they are to draw their own random numbers between the split layers.
    """
    if _is_torchs_own_layer(scope.module):
        return False
    device = next((tensor.device for tensor in tensors_by_keys(arguments).values()), torch.device("cpu"))
    # The names stay, where the parameters are replaced.
    named = {parameter_of(each): name for name, each in torch_compat.held_parameters(scope.module)}
    cuts = {named[each]: dim for split in scope.layers for each, dim in split.cuts.items()}
    partial = {named[each] for split in scope.layers for each in split.partial}

    def attempt(is_exact: bool) -> bool:
        with isolation.isolated(scope.module, device, is_exact):
            trial = _ScopeTrial(scope, ranks, cuts, partial, device, is_exact)
            # Transformers collects its layers' outputs through a context variable.
            return contextvars.Context().run(trial.run, arguments)

    try:
        try:
            return attempt(is_exact=True)
        except _FailsWhole:  # it may have kernels only for 16 bits
            return attempt(is_exact=False)
    except _FailsWhole as failure:
        raise ValueError(_UNCHECKED.format(name=scope.name, failure=failure.__cause__)) from failure.__cause__
    except Differs as difference:
        raise ValueError(_REFUSAL.format(size=ranks.size, name=scope.name, cause=difference)) from difference.__cause__


def _is_torchs_own_layer(module: nn.Module) -> bool:
    """Then there is nothing to find, and its whole weight may be the model's largest."""
    forward = torch_compat.original_class(module).forward
    is_known = forward in (nn.Linear.forward, nn.Embedding.forward) or is_transposed(module)
    with as_plain(module):
        return is_known and "forward" not in vars(module) and not getattr(module, "scale_grad_by_freq", False)


class _ScopeTrial:
    """Compares an isolated scope with itself split. `cuts` and `partial` go by the names of its parameters."""

    def __init__(
        self,
        scope: Scope,
        ranks: LayerRanks,
        cuts: Mapping[str, int],
        partial: set[str],
        device: torch.device,
        is_exact: bool,
    ) -> None:
        self._module = scope.module
        self._ranks = ranks
        self._cuts = cuts
        self._partial = partial
        self._device = device
        self._is_exact = is_exact
        self._splitting = split_scope(scope, ranks)
        self._wholes = dict(scope.module.named_parameters())
        self._slices = {name: self._slice_of(name) for name in self._wholes}
        self._names = {parameter: name for both in (self._wholes, self._slices) for name, parameter in both.items()}
        self._buffers = {name: each.clone() for name, each in scope.module.named_buffers()}
        self._tolerance = isolation.tolerance(self._wholes.values(), device, isolation.ROUNDING_OF_A_SUM)

    def run(self, real: Arguments) -> bool:
        before = isolation.torchs_random_states(self._device)
        roles = self._find_roles(real)
        is_random = isolation.has_drawn_since(before, self._device)
        has_own_draws = is_random and self._can_draw_apart(self._noisy(real, roles, 0))
        with _without_dropout():
            if is_random:
                self._stop_other_draws(self._noisy(real, roles, 0))
            differences = []
            for seed in range(TRIES):
                differences.append(self._difference(self._noisy(real, roles, seed)))
                if differences[-1] is None:
                    return has_own_draws
        raise Differs(differences[0])

    def _stop_other_draws(self, arguments: Arguments) -> None:
        self._hold(self._wholes)
        before = isolation.torchs_random_states(self._device)
        self._outputs(arguments)
        if isolation.has_drawn_since(before, self._device):
            isolation.stop_drawing(self._module)

    def _slice_of(self, name: str) -> nn.Parameter:
        whole = self._wholes[name]
        if name not in self._cuts:
            return whole
        return nn.Parameter(self._ranks.own_part(whole.detach(), self._cuts[name]).contiguous(), whole.requires_grad)

    def _hold(self, parameters: Mapping[str, nn.Parameter]) -> None:
        for layer in self._module.modules():
            for key, held in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
                torch_compat.set_parameter(layer, key, parameters[self._names[held]])

    def _find_roles(self, real: Arguments) -> Mapping[Keys, Role]:
        """Find the axes of the arguments that can be cut short. The whole scope must run on the result."""
        failure = None
        for roles in _guesses(real):
            try:
                self._outputs(self._noisy(real, roles, 0))
                return roles
            except _FATAL:
                raise
            except Exception as error:
                failure = error
        raise _FailsWhole from failure

    def _noisy(self, real: Arguments, roles: Mapping[Keys, Role], seed: int) -> Arguments:
        """The arguments for the first tokens, with noise in place of the hidden states."""
        generator = torch.Generator().manual_seed(seed)
        floats = [keys for keys, tensor in tensors_by_keys(real).items() if tensor.is_floating_point()]

        def change(keys: Keys, tensor: Tensor) -> Tensor:
            growing = roles[keys].growing if keys in roles else ()
            shape = [min(size, SHORT) if axis in growing else size for axis, size in enumerate(tensor.shape)]
            is_noise = keys in floats[:1] or tensor.requires_grad
            if is_noise:
                tensor = torch.randn(shape, generator=generator, device="cpu").to(tensor.device, tensor.dtype)
            else:
                tensor = tensor[tuple(map(slice, shape))]
            tensor = isolation.widened(tensor) if self._is_exact else tensor
            return tensor.requires_grad_() if is_noise else tensor

        arguments: Arguments = map_by_keys(change, real)
        return arguments

    def _outputs(self, arguments: Arguments) -> dict[Keys, Tensor]:
        random.seed(0)
        # It may edit its hidden states in place.
        args, kwargs = map_by_keys(lambda _, each: each.clone() if each.requires_grad else each, arguments)
        with undoing_edits_of(args, kwargs):
            return tensors_by_keys(self._module.forward(*args, **kwargs))

    def _result(self, arguments: Arguments, parameters: Mapping[str, nn.Parameter]) -> _Result:
        self._hold(parameters)
        for name, values in self._buffers.items():
            path, _, key = name.rpartition(".")
            setattr(self._module.get_submodule(path), key, values.clone())
        outputs = self._outputs(arguments)
        buffers = {
            name: each.detach().clone() for name, each in self._module.named_buffers() if each.is_floating_point()
        }
        generator = torch.Generator().manual_seed(0)
        probes = {
            keys: torch.randn(each.shape, generator=generator, device="cpu").to(each)
            for keys, each in outputs.items()
            if each.requires_grad
        }
        leaves = [each for each in tensors_by_keys(arguments).values() if each.requires_grad]
        inputs = {f"its input {place}".removesuffix(" 0"): each for place, each in enumerate(leaves)}
        inputs |= {name: each for name, each in parameters.items() if each.requires_grad}
        gradients = isolation.gradients_of(outputs, probes, inputs)
        return _Result({dotted(keys): each.detach() for keys, each in outputs.items()}, gradients, buffers)

    def _split_result(self, arguments: Arguments) -> _Result:
        try:
            return self._result(arguments, self._slices)
        except _FATAL:
            raise
        except Exception as failure:
            reads_cache = not all(is_empty_for(self._module, cache) for cache in caches_in(arguments))
            raise Differs(f"it raises {failure!r:.300}. {_OF_CACHES if reads_cache else _OF_SHAPES}") from failure

    def _difference(self, arguments: Arguments) -> str | None:
        """How the split scope differs from the whole one, on any of the ranks."""
        expected = self._result(arguments, self._wholes)
        for name in expected.gradients.keys() & self._cuts.keys():
            expected.gradients[name] = self._ranks.own_part(expected.gradients[name], self._cuts[name]).clone()
        found = self._split_result(arguments)
        for name in sorted(found.gradients.keys() & self._partial):
            found.gradients[name] = self._ranks.sum(found.gradients[name])
        for what, one, other in zip(_RESULTS, found, expected, strict=True):
            for name in one.keys() & other.keys():
                if one[name].shape != other[name].shape:
                    return f"{what.format(name).strip()} has only one rank's part. {_OF_MIXING}"
            name, error = isolation.worst_error(one, other)
            worst = float(self._ranks.all_gather(torch.tensor([error], device=self._device)).max())
            if not worst <= self._tolerance:
                return f"{what.format(name).strip()} is off by {worst:.1%}. {self._advice_for(name)}"
        return None

    def _advice_for(self, name: str) -> str:
        is_unplanned = name in self._wholes and name not in self._cuts and name not in self._partial
        return _OF_PARAMETERS.format(pattern=name.rpartition(".")[0]) if is_unplanned else _OF_MIXING

    def _can_draw_apart(self, arguments: Arguments) -> bool:
        """Whether all that is drawn between the split layers is for slices, so that each rank may draw its own.

        If a branch that is whole draws there too, all ranks must draw the same numbers throughout.
        """
        with _DrawLog() as whole:
            self._result(arguments, self._wholes)
        with _DrawLog() as split:
            self._splitting.draws = split
            self._split_result(arguments)
        self._splitting.draws = None
        if len(whole.shapes) != len(split.shapes):
            return False
        return all(whole.shapes[place] != split.shapes[place] for place in split.between_layers)


class _DrawLog(torch_compat.DispatchMode):
    """Notes the shape of each random draw of a forward pass. As a `DrawSwitch` it learns where the draws lie."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[torch.Size] = []
        self.between_layers: list[int] = []
        self._is_between = False

    def begin(self) -> None:
        self._is_between = True

    def end(self) -> None:
        self._is_between = False

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        result = func(*args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded in func.tags and not torch_compat.in_backward():
            if self._is_between:
                self.between_layers.append(len(self.shapes))
            self.shapes.append(next(iter(tensors_by_keys(result).values())).shape)
        return result


@contextlib.contextmanager
def _without_dropout() -> Iterator[None]:
    """The scope stays in training, so that the code which runs only there is checked too."""
    attend: Callable[..., Tensor] = F.scaled_dot_product_attention

    def attend_without(*args: Any, **kwargs: Any) -> Tensor:
        if len(args) > 4:
            return attend(*args[:4], 0.0, *args[5:], **kwargs)
        return attend(*args, **kwargs | {"dropout_p": 0.0})

    with Patches() as patches:
        patches.set(F, "dropout", lambda input, *_, **__: input)
        patches.set(F, "scaled_dot_product_attention", attend_without)
        yield


def _guesses(real: Arguments) -> Iterator[Mapping[Keys, Role]]:
    """Roles by which the arguments may be cut short, and last none, which leaves them as they are."""
    hidden = keys_of_hidden_states(real)
    if hidden is not None:
        tensors = tensors_by_keys(real)
        length = tensors[hidden].shape[TOKEN_AXIS]
        # Such as the borders of packed documents, by which a kernel would read past the end.
        has_offsets = any(not each.is_floating_point() and length not in each.shape for each in tensors.values())
        if length > SHORT and not has_offsets:
            yield from itertools.islice(guess_roles(real, hidden), _MOST_GUESSES)
    yield {}
