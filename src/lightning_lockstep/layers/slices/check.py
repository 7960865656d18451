"""Finds out whether a plan gives a scope's own outputs and gradients, and refuses it by name if not.

The scope runs whole and then split, on a short batch of noise and on copies of its weights. That happens at its first
call, when its real arguments are known, and before any update.
"""

import contextvars
import itertools
import random
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import LockstepError
from lightning_lockstep.layers import isolation
from lightning_lockstep.layers.isolation import SHORT, TRIES, Differs
from lightning_lockstep.layers.slices.exchange import LayerRanks
from lightning_lockstep.layers.slices.plans import Scope, is_transposed
from lightning_lockstep.layers.slices.styles import OwnDraws, split_scope
from lightning_lockstep.layers.tokens.arguments import (
    TOKEN_AXIS,
    Arguments,
    Role,
    guess_roles,
    keys_of_hidden_states,
    map_by_keys,
    tensors_by_keys,
)
from lightning_lockstep.sharding.running.weights import parameter_of
from lightning_lockstep.sharding.undoing import undoing_edits_of
from lightning_lockstep.trees import Keys, dotted

_MOST_GUESSES = 4
_REFUSAL = (
    "tensor_parallel_size={size} cannot split {name} by this plan: {cause}. Between a 'colwise' layer and its "
    "'rowwise' one, each rank has only some of the features or heads, so the code there must treat each by itself, "
    "and reshape with -1 for their number. A layer there that has parameters needs the style "
    "'replicated_with_grad_allreduce'. A fused layer, such as one for queries, keys and values, needs "
    "'colwise_gather_output', with 'rowwise_split_input' after it."
)
_UNCHECKED = "Tensor parallelism could not check {name}, which raises {failure!r:.300} even when it is whole."
_FATAL = (LockstepError, torch.OutOfMemoryError)


class _Result(NamedTuple):
    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]


class _FailsWhole(Exception):
    """The scope raises on all arguments that were tried, although nothing is split."""


def check_scope(scope: Scope, arguments: Arguments, ranks: LayerRanks, draws: OwnDraws) -> bool:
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
            trial = _Trial(scope, ranks, cuts, partial, device, is_exact)
            # Transformers collects its layers' outputs through a context variable.
            return contextvars.Context().run(trial.run, arguments, draws)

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
    return is_known and not getattr(module, "scale_grad_by_freq", False)


class _Trial:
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
        self._tolerance = isolation.tolerance(self._wholes.values(), device, isolation.ROUNDING_OF_A_SUM)

    def run(self, real: Arguments, draws: OwnDraws) -> bool:
        before = isolation.torchs_random_states(self._device)
        roles = self._find_roles(real)
        is_random = isolation.has_drawn_since(before, self._device)
        has_own_draws = is_random and self._can_draw_apart(self._noisy(real, roles, 0), draws)
        if is_random:
            isolation.stop_drawing(self._module)
        differences = []
        for seed in range(TRIES):
            differences.append(self._difference(self._noisy(real, roles, seed)))
            if differences[-1] is None:
                return has_own_draws
        raise Differs(differences[0])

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
        outputs = self._outputs(arguments)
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
        return _Result({dotted(keys): each.detach() for keys, each in outputs.items()}, gradients)

    def _split_result(self, arguments: Arguments) -> _Result:
        try:
            return self._result(arguments, self._slices)
        except _FATAL:
            raise
        except Exception as failure:
            raise Differs(f"when it is split, it raises {failure!r:.300}") from failure
        finally:
            self._splitting.end_slices()

    def _difference(self, arguments: Arguments) -> str | None:
        """How the split scope differs from the whole one, on any of the ranks."""
        expected = self._result(arguments, self._wholes)
        for name in expected.gradients.keys() & self._cuts.keys():
            expected.gradients[name] = self._ranks.own_part(expected.gradients[name], self._cuts[name]).clone()
        found = self._split_result(arguments)
        for name in sorted(found.gradients.keys() & self._partial):
            found.gradients[name] = self._ranks.sum(found.gradients[name])
        if {name: each.shape for name, each in found.outputs.items()} != {
            name: each.shape for name, each in expected.outputs.items()
        }:
            return "when it is split, it returns only a part of a tensor"
        for what, one, other in zip(("its output {}", "the gradient of {}"), found, expected, strict=True):
            name, error = isolation.worst_error(one, other)
            errors = self._ranks.all_gather(torch.tensor([error], device=self._device))
            if not errors.max() <= self._tolerance:
                return f"when it is split, {what.format(name).strip()} is off by {float(errors.max()):.1%}"
        return None

    def _can_draw_apart(self, arguments: Arguments, draws: OwnDraws) -> bool:
        """Whether the ranks' outputs stay the same if each draws its own numbers between the split layers.

        They do not if a branch that is whole draws there too. All ranks then draw the same numbers throughout.
        """
        for choice in (draws, None):
            self._splitting.draws = choice
            outputs = self._split_result(arguments).outputs
            everyones = {name: self._ranks.all_gather(each) for name, each in outputs.items() if each.numel()}
            firsts = {name: each[:1].expand_as(each) for name, each in everyones.items()}
            self._splitting.draws = None
            if isolation.worst_error(everyones, firsts)[1] <= self._tolerance:
                return choice is not None
        raise Differs("when it is split and draws random numbers, the ranks get different outputs")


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
