"""Compares a block's gradients on one short batch, split and whole.

Note [Checking a block]
A block can be split if only its attention relates tokens to each other, and if nothing in it depends on where its
input begins or ends. So attention is replaced by a stand-in that works token by token, and the block runs on some
tokens at once and then piece by piece. Outputs and gradients must agree, and attention must get the same mask.

Each rank does that alone, at the block's first call, when its real arguments are known. It holds one block's weights.
"""

import contextlib
import contextvars
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import LockstepError
from lightning_lockstep.layers.tokens.arguments import (
    TOKEN_AXIS,
    Arguments,
    Role,
    Roles,
    guess_roles,
    map_by_keys,
    tensors_by_keys,
)
from lightning_lockstep.layers.tokens.attention import attending_by
from lightning_lockstep.layers.tokens.exchange import Division
from lightning_lockstep.layout import is_sharded
from lightning_lockstep.patches import Patches
from lightning_lockstep.sharding.substitutes import with_tensors_replaced
from lightning_lockstep.sharding.tensors.gathering import on_demand, service_of
from lightning_lockstep.trees import Keys, dotted

# Three pieces of unequal lengths.
_TOKENS = 23
_PIECES = 3
# Rounding can send a token to another expert. A real fault shows with any values.
_TRIES = 3
_LEAST_TOLERANCE = 1e-3
_ROUNDINGS = 6
# A gradient this much smaller than the largest may be all rounding.
_NEGLIGIBLE = 1e-3

_REFUSAL = (
    "context_parallel_size={ranks} cannot split {name}: {cause}. A block must take (batch, tokens, width), get its "
    "positions and masks as arguments, and relate tokens only in torch.nn.functional.scaled_dot_product_attention. "
    "For Transformers that is attn_implementation='sdpa'. Otherwise leave context_parallel_size out."
)
_HEADS = "context_parallel_size={ranks} does not divide the {heads} attention heads of {name}. Choose one of {sizes}."


class _Differs(Exception):
    """The pieces do not give the whole's result."""


class _Attention(NamedTuple):
    """What a call of attention was given, apart from the tokens."""

    heads: int
    mask: Tensor | None
    options: object


def refusal(name: str, ranks: int, cause: str) -> ValueError:
    return ValueError(_REFUSAL.format(ranks=ranks, name=name, cause=cause))


def check_block(block: nn.Module, name: str, arguments: Arguments, hidden: Keys, ranks: int) -> Roles:
    """Find the roles with which the block can be split between `ranks`, or raise a ValueError that names it."""
    first_failure: Exception | None = None
    with _isolated(block, tensors_by_keys(arguments)[hidden].device):
        for roles, seed in ((roles, seed) for seed in range(_TRIES) for roles in guess_roles(arguments, hidden)):
            trial = _BlockTrial(block, arguments, hidden, roles, seed)
            try:
                # Transformers collects its layers' outputs through a context variable.
                with attending_by(trial.attend):
                    outputs = contextvars.Context().run(trial.run)
            except LockstepError:
                raise
            except Exception as failure:
                first_failure = first_failure or failure.with_traceback(None)
                continue
            check_heads(name, ranks, [attention.heads for attention in trial.attentions])
            return Roles(roles, outputs)
    if isinstance(first_failure, _Differs):
        raise refusal(name, ranks, str(first_failure))
    raise refusal(name, ranks, f"on a part of the tokens it raises {first_failure!r:.300}")


def check_heads(name: str, ranks: int, heads: Sequence[int]) -> None:
    common = math.gcd(*heads)
    if common % ranks:
        sizes = ", ".join(str(size) for size in range(1, common + 1) if common % size == 0)
        raise ValueError(_HEADS.format(ranks=ranks, heads=common, name=name, sizes=sizes))


@contextlib.contextmanager
def _isolated(block: nn.Module, device: torch.device) -> Iterator[None]:
    """Inside, the block has gradients of its own and no dropout, and running it leaves no mark."""
    kind = device.type
    with Patches() as stack:
        stack.enter_context(torch.random.fork_rng([] if kind == "cpu" else [device], device_type=_with_rng(kind)))
        stack.enter_context(with_tensors_replaced(block, _substitute))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
        is_autocast = torch.is_autocast_enabled(kind)
        stack.enter_context(torch.autocast(kind, torch.get_autocast_dtype(kind), is_autocast, cache_enabled=False))
        stack.set(F, "dropout", lambda input, *_, **__: input)
        yield


def _with_rng(kind: str) -> str:
    """`fork_rng` always serves the CPU, and wants the name of an accelerator."""
    return "cuda" if kind == "cpu" else kind


def _substitute(tensor: Tensor) -> Tensor:
    if is_sharded(tensor):  # of a unit inside the block
        service = service_of(tensor)
        with torch.no_grad():
            whole = on_demand(tensor)
        dtype = None if service is None else service.unit.fsdp.policy.param_dtype
        return whole.to(dtype) if dtype is not None and whole.is_floating_point() else whole
    if isinstance(tensor, nn.Parameter):
        return tensor.detach() if tensor.requires_grad else tensor
    return tensor.detach().clone()


class _BlockTrial:
    """One comparison, for one guess of the arguments' roles. See Note [Checking a block]."""

    def __init__(
        self, block: nn.Module, arguments: Arguments, hidden: Keys, roles: Mapping[Keys, Role], seed: int
    ) -> None:
        self._block = block
        self._arguments = arguments
        self._hidden = hidden
        self._roles = roles
        self._generator = torch.Generator().manual_seed(seed)
        real = tensors_by_keys(arguments)[hidden]
        self._device = real.device
        self._length = min(real.shape[TOKEN_AXIS], _TOKENS)
        self._mixers: dict[tuple[int, int, int], Tensor] = {}
        # Of the latest run. Its tokens are None once it has ended, and only a checkpoint may repeat it.
        self.attentions: list[_Attention] = []
        self._tokens: int | None = None

    def run(self) -> dict[Keys, int | None]:
        """Return the divided axis of each output. It raises if the block cannot be split with these roles."""
        short = map_by_keys(self._shortened, self._arguments)
        leaves = {"its input": tensors_by_keys(short)[self._hidden].requires_grad_()}
        leaves |= {name: each for name, each in self._block.named_parameters() if each.requires_grad}
        whole = self._outputs_without_noise(short)
        expected = self.attentions
        probes = {keys: self._noise_like(output) for keys, output in whole.items() if output.requires_grad}
        gradients = _gradients(whole, probes, leaves)

        count = max(min(_PIECES, self._length // 2), 1)
        divisions = [Division(self._length, count, place) for place in range(count)]
        pieces = []
        for division in divisions:
            pieces.append(self._outputs(self._piece_of(short, division), division.own_length))
            if not _are_alike(self.attentions, expected):
                raise _Differs("its attention gets another mask, or other options, for a part of the tokens")
        axes = {keys: self._divided_axis(output, pieces[0][keys]) for keys, output in whole.items()}
        if not any(axis is not None for axis in axes.values()):
            raise _Differs("it returns no tensor that has a row for each token")
        joined = {keys: _joined([piece[keys] for piece in pieces], axis, divisions) for keys, axis in axes.items()}

        self._compare("the gradient of {}", _gradients(joined, probes, leaves), gradients)
        self._compare("its output {}", _by_name(joined), _by_name(whole))
        return axes

    def _shortened(self, keys: Keys, tensor: Tensor) -> Tensor:
        shape = list(tensor.shape)
        for axis in self._roles[keys].growing:
            shape[axis] = self._length
        # Reading a block's output would make the ranks join it.
        if keys == self._hidden or (type(tensor) is not Tensor and not isinstance(tensor, nn.Parameter)):
            return self._noise(shape, tensor.dtype)
        return tensor.detach()[tuple(map(slice, shape))]

    def _piece_of(self, arguments: Arguments, division: Division) -> Arguments:
        def piece(keys: Keys, tensor: Tensor) -> Tensor:
            axis = self._roles[keys].divided
            return tensor if axis is None else division.own_part(tensor, axis)

        pieces: Arguments = map_by_keys(piece, arguments)
        return pieces

    def _outputs_without_noise(self, arguments: Arguments) -> dict[Keys, Tensor]:
        """If the block draws random numbers in training, it is switched to evaluation. BatchNorm draws none."""
        before = _random_states(self._device)
        outputs = self._outputs(arguments, self._length)
        if all(map(torch.equal, before, _random_states(self._device))):
            return outputs
        for layer in self._block.modules():
            layer.training &= isinstance(layer, torch_compat.BatchNorm)
        return self._outputs(arguments, self._length)

    def _outputs(self, arguments: Arguments, tokens: int) -> dict[Keys, Tensor]:
        self.attentions = []
        self._tokens = tokens
        args, kwargs = map_by_keys(lambda _, t: t.clone(), arguments)  # the block may edit them
        outputs = tensors_by_keys(self._block.forward(*args, **kwargs))
        self._tokens = None
        return outputs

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
        heads = query.shape[1]
        if self._tokens is not None:
            if any(each.ndim != 4 or each.shape[2] != self._tokens for each in (query, key, value)):
                raise _Differs("its attention is not over its own tokens, as (batch, heads, tokens, width)")
            self.attentions.append(_Attention(heads, attn_mask, (is_causal, options)))
        mixed = (each @ self._mixer(place, each, value) for place, each in enumerate((query, key, value)))
        return torch.stack([each.repeat_interleave(heads // each.shape[1], 1) for each in mixed]).sum(0).to(value.dtype)

    def _mixer(self, place: int, source: Tensor, value: Tensor) -> Tensor:
        key = (place, source.shape[3], value.shape[3])
        if key not in self._mixers:
            self._mixers[key] = self._noise(key[1:], source.dtype) / math.sqrt(source.shape[3])
        return self._mixers[key]

    def _noise(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, generator=self._generator, device="cpu").to(self._device, dtype)

    def _noise_like(self, tensor: Tensor) -> Tensor:
        return self._noise(tensor.shape, tensor.dtype)

    def _divided_axis(self, whole: Tensor, piece: Tensor) -> int | None:
        if self._length < 4 and whole.shape[TOKEN_AXIS : TOKEN_AXIS + 1] == (self._length,):  # it had one piece
            return TOKEN_AXIS
        return next((axis for axis in range(whole.ndim) if whole.shape[axis] != piece.shape[axis]), None)

    def _compare(self, what: str, found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
        sizes = {name: _root_mean_square(tensor) for name, tensor in expected.items()}
        floor = _NEGLIGIBLE * max(sizes.values(), default=0)
        errors = {}
        for name in expected.keys() | found.keys():
            difference = _root_mean_square(found.get(name, torch.zeros(())) * 1.0 - expected.get(name, 0) * 1.0)
            errors[name] = difference and difference / max(sizes.get(name, 0), floor, torch.finfo().tiny)
        worst = max(sorted(errors), key=errors.__getitem__, default="")
        if errors and errors[worst] > self._tolerance():
            raise _Differs(f"with its tokens divided, {what.format(worst).strip()} is off by {errors[worst]:.1%}")

    def _tolerance(self) -> float:
        kind = self._device.type
        tensors = [*self._block.parameters(), tensors_by_keys(self._arguments)[self._hidden]]
        dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
        if torch.is_autocast_enabled(kind):
            dtypes.add(torch.get_autocast_dtype(kind))
        if kind != "cpu":  # TF32 has as many digits
            dtypes.add(torch.float16)
        return max(_LEAST_TOLERANCE, *(_ROUNDINGS * torch.finfo(dtype).eps for dtype in dtypes))


def _gradients(
    outputs: Mapping[Keys, Tensor], probes: Mapping[Keys, Tensor], leaves: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    torch.autograd.backward([outputs[keys] for keys in probes], list(probes.values()))
    found = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
    for leaf in leaves.values():
        leaf.grad = None
    return found


def _joined(pieces: Sequence[Tensor], axis: int | None, divisions: Sequence[Division]) -> Tensor:
    """An axis may have the tokens of each sample in turn. Without one, every piece must give the whole's value."""
    if axis is None:
        return pieces[-1]
    by_sample = [piece.unflatten(axis, (-1, each.own_length)) for piece, each in zip(pieces, divisions, strict=True)]
    return torch.cat(by_sample, axis + 1).flatten(axis, axis + 1)


def _by_name(outputs: Mapping[Keys, Tensor]) -> dict[str, Tensor]:
    return {dotted(keys): output.detach() for keys, output in outputs.items()}


def _are_alike(found: Sequence[_Attention], expected: Sequence[_Attention]) -> bool:
    for one, other in itertools.zip_longest(found, expected):
        if one is None or other is None or one.options != other.options or (one.mask is None) != (other.mask is None):
            return False
        if one.mask is not None and other.mask is not None and not torch.equal(one.mask, other.mask):
            return False
    return True


def _root_mean_square(tensor: Tensor) -> float:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return float(torch.linalg.vector_norm(tensor.to(dtype))) / math.sqrt(max(tensor.numel(), 1))


def _random_states(device: torch.device) -> list[Tensor]:
    of_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *of_device]
