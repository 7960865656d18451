"""Runs a block on its tokens at once and in pieces, and compares the two. See Note [Checking a block]."""

import contextlib
import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_lockstep.layers import isolation
from lightning_lockstep.layers.isolation import SHORT, Differs, gradients_of, norm, widened
from lightning_lockstep.layers.tokens.arguments import (
    TOKEN_AXIS,
    Arguments,
    Role,
    Roles,
    map_by_keys,
    tensors_by_keys,
)
from lightning_lockstep.layers.tokens.boundary import SplitTokens
from lightning_lockstep.layers.tokens.exchange import Division
from lightning_lockstep.sharding.undoing import undoing_edits_of
from lightning_lockstep.trees import Keys, dotted, leaves

# A short batch is cut into so many pieces, of unequal lengths.
_PIECES = 3
# What rounding may do to one token's values, in units of the dtype's precision.
_ROUNDING_OF_A_TOKEN = 3
_OTHER_MASK = "its attention gets another mask, or other options, for a part of the tokens"


class _Enough(Exception):
    """All calls of attention have been seen, so the rest of the block need not run."""


class _Attention(NamedTuple):
    """What a call of attention was given."""

    inputs: tuple[Tensor, ...]
    mask: Tensor | None
    options: object


class BlockTrial:
    """One comparison, on hidden states that are noise from `seed`, for one guess of the arguments' `roles`.

    With `is_exact` the arguments are widened to 32 bits.
    """

    def __init__(
        self,
        block: nn.Module,
        arguments: Arguments,
        hidden: Keys,
        seed: int,
        roles: Mapping[Keys, Role],
        is_exact: bool,
    ) -> None:
        self._block = block
        self._arguments = arguments
        self._hidden = hidden
        self._roles = roles
        self._seed = seed
        self._convert: Callable[[Tensor], Tensor] = widened if is_exact else lambda tensor: tensor
        self._generator = torch.Generator().manual_seed(seed)
        self._real = tensors_by_keys(arguments)[hidden]
        self._device = self._real.device
        self._mixers: dict[tuple[int, int, int], Tensor] = {}
        self._draws = False
        # Of the latest run. Its tokens are None once it has ended, and only a checkpoint may repeat it.
        self._attentions: list[_Attention] = []
        self._tokens: int | None = None
        self._most_calls = math.inf

    def find_roles(self) -> Roles:
        """Compare outputs and gradients on a short batch. It raises if the block cannot be split with these roles."""
        length = min(self._real.shape[TOKEN_AXIS], SHORT)
        short = self._with_length(length)
        inputs = {"its input": tensors_by_keys(short)[self._hidden].requires_grad_()}
        inputs |= {name: each for name, each in self._block.named_parameters() if each.requires_grad}
        whole = self._outputs_without_noise(short, length)
        expected = self._attentions
        probes = {keys: self._noise(each.shape, each.dtype) for keys, each in whole.items() if each.requires_grad}
        gradients = gradients_of(whole, probes, inputs)

        count = max(min(_PIECES, length // 2), 1)
        divisions = [Division(length, count, place) for place in range(count)]
        pieces = []
        for division in divisions:
            pieces.append(self._outputs(self._piece_of(short, division), division.own_length))
            _compare_masks(self._attentions, expected)
        axes = {keys: _divided_axis(output, pieces[0][keys], length) for keys, output in whole.items()}
        if all(axis is None for axis in axes.values()):
            raise Differs("it returns no tensor that has a row for each token")
        joined = {keys: _joined([piece[keys] for piece in pieces], axis, divisions) for keys, axis in axes.items()}

        self._compare("the gradient of {}", gradients_of(joined, probes, inputs), gradients)
        self._compare("its output {}", _by_name(joined), _by_name(whole))
        return Roles(self._roles, axes, tuple(each.inputs[0].shape[1] for each in expected), self._draws)

    def compare_attention(self, division: Division, calls: int) -> None:
        """Compare what the block's `calls` of attention get for one part of the tokens, at the real length."""
        self._most_calls = calls
        arguments = self._with_length(division.length)
        self._outputs_without_noise(arguments, division.length)
        expected = self._attentions
        self._outputs(self._piece_of(arguments, division), division.own_length)
        _compare_masks(self._attentions, expected)
        for own, whole in zip(self._attentions, expected, strict=True):
            for name, found, of_all in zip(("queries", "keys", "values"), own.inputs, whole.inputs, strict=True):
                wanted = division.own_part(of_all, 2)
                errors = norm(found - wanted, (0, 1, 3)) / norm(wanted, (0, 1, 3))
                worst = float(errors.nan_to_num(0, 0).max())
                if worst > self._tolerance(_ROUNDING_OF_A_TOKEN):
                    raise Differs(f"with {division.length} tokens divided, its {name} are off by up to {worst:.1%}")

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        """Stand in for attention. The result depends on all of a token's query, key and value, and on no other."""
        inputs = (query, key, value)
        if self._tokens is not None:
            if any(each.ndim != 4 or each.shape[2] != self._tokens for each in inputs):
                raise Differs("its attention is not over its own tokens, as (batch, heads, tokens, width)")
            self._attentions.append(_Attention(inputs, attn_mask, (is_causal, options)))
            if len(self._attentions) >= self._most_calls:
                raise _Enough
        mixed = (each @ self._mixer(place, each, value) for place, each in enumerate(inputs))
        for_each_query = [each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in mixed]
        return torch.stack(for_each_query).sum(0).to(value.dtype)

    def _with_length(self, length: int) -> Arguments:
        """The arguments for the first tokens. Reading an earlier block's output would make the ranks join it."""

        def cut_short(keys: Keys, tensor: Tensor) -> Tensor:
            growing = self._roles[keys].growing
            shape = [length if axis in growing else size for axis, size in enumerate(tensor.shape)]
            if keys != self._hidden and not isinstance(tensor, SplitTokens):
                return tensor.detach()[tuple(map(slice, shape))]
            noise = self._noise([min(size, SHORT) if axis in growing else size for axis, size in enumerate(shape)])
            for axis in growing:
                noise = noise.index_select(axis, torch.arange(length, device=self._device) % SHORT)
            return noise.to(tensor.dtype)

        arguments: Arguments = map_by_keys(lambda *leaf: self._convert(cut_short(*leaf)), self._arguments)
        return arguments

    def _piece_of(self, arguments: Arguments, division: Division) -> Arguments:
        def piece(keys: Keys, tensor: Tensor) -> Tensor:
            axis = self._roles[keys].divided
            return tensor if axis is None else division.own_part(tensor, axis)

        pieces: Arguments = map_by_keys(piece, arguments)
        return pieces

    def _outputs_without_noise(self, arguments: Arguments, tokens: int) -> dict[Keys, Tensor]:
        """If the block draws random numbers in training, it is switched to evaluation. BatchNorm draws none."""
        before = isolation.torchs_random_states(self._device)
        outputs = self._outputs(arguments, tokens)
        self._draws = isolation.has_drawn_since(before, self._device)
        if not self._draws:
            return outputs
        isolation.stop_drawing(self._block)
        return self._outputs(arguments, tokens)

    def _outputs(self, arguments: Arguments, tokens: int) -> dict[Keys, Tensor]:
        self._attentions = []
        self._tokens = tokens
        random.seed(self._seed)
        # The block may edit its hidden states in place.
        args, kwargs = map_by_keys(lambda keys, each: each.clone() if keys == self._hidden else each, arguments)
        before = [(keys, id(leaf)) for keys, leaf in leaves((args, kwargs))]
        outputs = {}
        with undoing_edits_of(args, kwargs), contextlib.suppress(_Enough):
            outputs = tensors_by_keys(self._block.forward(*args, **kwargs))
            if before != [(keys, id(leaf)) for keys, leaf in leaves((args, kwargs))]:
                raise Differs("it changes a list or a dict among its arguments, which would get only one rank's tokens")
        self._tokens = None
        return outputs

    def _mixer(self, place: int, source: Tensor, value: Tensor) -> Tensor:
        key = (place, source.shape[3], value.shape[3])
        if key not in self._mixers:
            self._mixers[key] = self._noise(key[1:], source.dtype) / math.sqrt(source.shape[3])
        return self._mixers[key]

    def _noise(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator, device="cpu").to(self._device, dtype)

    def _compare(self, what: str, found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
        worst, error = isolation.worst_error(found, expected)
        if error > self._tolerance(isolation.ROUNDING_OF_A_SUM):
            raise Differs(f"with its tokens divided, {what.format(worst).strip()} is off by {error:.1%}")

    def _tolerance(self, roundings: int) -> float:
        hidden = self._convert(torch.empty(0, dtype=self._real.dtype, device="cpu"))
        return isolation.tolerance([*self._block.parameters(), hidden], self._device, roundings)


def _divided_axis(whole: Tensor, piece: Tensor, length: int) -> int | None:
    if length < 4 and whole.shape[TOKEN_AXIS : TOKEN_AXIS + 1] == (length,):  # it had one piece
        return TOKEN_AXIS
    return next((axis for axis in range(whole.ndim) if whole.shape[axis] != piece.shape[axis]), None)


def _joined(pieces: Sequence[Tensor], axis: int | None, divisions: Sequence[Division]) -> Tensor:
    """An axis may have the tokens of each sample in turn. Without one, a piece must give the whole's value."""
    if axis is None:
        return pieces[-1]
    by_sample = [piece.unflatten(axis, (-1, each.own_length)) for piece, each in zip(pieces, divisions, strict=True)]
    return torch.cat(by_sample, axis + 1).flatten(axis, axis + 1)


def _by_name(outputs: Mapping[Keys, Tensor]) -> dict[str, Tensor]:
    return {dotted(keys): output.detach() for keys, output in outputs.items()}


def _compare_masks(found: Sequence[_Attention], expected: Sequence[_Attention]) -> None:
    if [(each.options, each.mask is None) for each in found] != [
        (each.options, each.mask is None) for each in expected
    ]:
        raise Differs(_OTHER_MASK)
    for one, other in zip(found, expected, strict=True):
        if one.mask is not None and other.mask is not None and not torch.equal(one.mask, other.mask):
            raise Differs(_OTHER_MASK)
