"""Runs a model's repeated blocks on this rank's tokens.

Note [Split blocks]
The batch stays whole. So the model embeds it, makes its positions and masks, and takes its loss as on one device.
Only inside a block's `forward` does a rank have a part of the tokens. The output has the whole shape again, but is
joined only if something else than the next block uses it. So hooks, and code between the blocks, see whole tensors.

A pass without gradients keeps no activations, and is not split. So a rank may evaluate or generate alone.
"""

import contextlib
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.layers.isolation import SHORT
from lightning_lockstep.layers.tokens import attention
from lightning_lockstep.layers.tokens.arguments import (
    TOKEN_AXIS,
    Arguments,
    Roles,
    guess_roles,
    keys_of_hidden_states,
    map_by_keys,
    signature_of,
    tensors_by_keys,
)
from lightning_lockstep.layers.tokens.boundary import Crossing, SplitTokens, cut, for_all_tokens, join
from lightning_lockstep.layers.tokens.check import check_block, check_length, refusal
from lightning_lockstep.layers.tokens.exchange import Division, TokenRanks, exchanging_between
from lightning_lockstep.layers.tokens.transformers import Caches, collectors_of_router_logits
from lightning_lockstep.patches import Patches
from lightning_lockstep.sharding.compilation import is_compiled
from lightning_lockstep.sharding.plain import add_method_until
from lightning_lockstep.sharding.setup.policies import repeated_blocks
from lightning_lockstep.trees import Keys, dotted

_NO_BLOCKS = (
    "context_parallel_size splits a model's repeated blocks, and {} has none. Put its layers, at least two of one "
    "class, into an nn.ModuleList or an nn.Sequential, or leave the option out."
)


@dataclass
class _Block:
    """What we know of one block. A *stack* is the blocks of one list."""

    name: str
    begins_stack: bool
    ends_stack: bool
    roles: dict[Hashable, Roles] = field(default_factory=dict)
    longest_checked: int = SHORT


@dataclass(eq=False)
class TokenSplitter:
    """Splits blocks between `ranks`. See Note [Split blocks]."""

    ranks: TokenRanks
    # Called with the hidden states before a stack runs.
    before_stack: Callable[[Tensor], None] = lambda _: None
    # Surrounds a block's call. Inside, ranks that give it another number draw other dropout masks.
    own_draws: Callable[[int], AbstractContextManager[object]] = contextlib.nullcontext
    # Told None when a block is found fit to be split, and the reason when one runs whole.
    note_block: Callable[[ValueError | None], None] = lambda _: None
    # Without it the likeliest roles are taken on trust, which is enough to predict memory.
    checks: bool = True
    _caches: Caches = field(default_factory=Caches, init=False)
    _latest: Division | None = field(default=None, init=False)

    def split(self, root: nn.Module, patches: Patches) -> None:
        """Split the blocks of `root` until `patches` closes. It raises a ValueError if there are none."""
        blocks = blocks_to_split(root)
        patches.enter_context(exchanging_between(self.ranks))
        attention.intercept_attention(blocks, patches)
        paths = {module: path for path, module in root.named_modules()}
        stacks = [paths[block].rpartition(".")[0] for block in blocks]
        for place, block in enumerate(blocks):
            known = _Block(
                name=f"{paths[block]} ({torch_compat.original_class(block).__name__})",
                begins_stack=stacks[place] not in stacks[:place],
                ends_stack=stacks[place] not in stacks[place + 1 :],
            )
            add_method_until(patches, block, "forward", _forward, block.forward, self, known)
        for model in collectors_of_router_logits(root, blocks):
            add_method_until(patches, model, "forward", _with_all_router_logits, model.forward, self)

    @torch_compat.never_compiled
    def enter(self, block: nn.Module, known: _Block, arguments: Arguments) -> "_OpenCall":
        """Begin a block's call, and give it this rank's part of its arguments."""
        if not torch_compat.in_backward():
            attention.leave_backward()  # the last one may have raised
        self._caches.check(known.name, arguments)
        if not _is_training(block):
            self._latest = None
            return _OpenCall(arguments)
        keys = keys_of_hidden_states(arguments)
        if keys is None:  # it may be one of some pooled heads, or of a convolutional tower
            self.note_block(refusal(known.name, self.ranks.size, "its first floats do not have three dimensions"))
            return _OpenCall(arguments)
        arguments = self._caches.withhold(known.name, arguments)
        tensors = tensors_by_keys(arguments)
        hidden = tensors[keys]
        if known.begins_stack and not torch_compat.in_backward():
            self.before_stack(hidden)
        self._latest = division = self.ranks.divide(hidden.shape[TOKEN_AXIS])
        roles = self._roles(block, known, arguments, keys, division)
        earlier_nodes = [tensor.grad_fn for tensor in tensors.values() if tensor.grad_fn is not None]
        crossing = Crossing(division, TOKEN_AXIS, known.name, earlier_nodes)

        def own_part(keys: Keys, tensor: Tensor) -> Tensor:
            axis = roles.arguments[keys].divided
            if axis is None:
                return for_all_tokens(tensor)
            if tensor is hidden or tensor.requires_grad or isinstance(tensor, SplitTokens):
                return cut(tensor, crossing._replace(axis=axis))
            return division.own_part(tensor, axis)

        call = attention.SplitCall(division)
        opened = _OpenCall(map_by_keys(own_part, arguments), partial(self._join_outputs, known, roles, crossing, call))
        # Compiled code draws all its numbers from one seed, and a mask for whole samples must be the same on all ranks.
        opened.contexts.enter_context(self.own_draws(0 if roles.draws and is_compiled(block) else self.ranks.rank))
        opened.contexts.enter_context(attention.running(call))
        return opened

    def _roles(self, block: nn.Module, known: _Block, arguments: Arguments, keys: Keys, division: Division) -> Roles:
        """Check the block, unless it has had such arguments, and such a length, before."""
        if not self.checks:
            return Roles(next(guess_roles(arguments, keys)), {(): TOKEN_AXIS, (0,): TOKEN_AXIS})
        rows, length, _ = tensors_by_keys(arguments)[keys].shape
        signature = (block.training, rows > 1, length >= 4, signature_of(arguments, length))
        if signature not in known.roles:
            known.roles[signature] = check_block(block, known.name, arguments, keys, self.ranks.size)
            self.note_block(None)
        roles = known.roles[signature]
        if length > known.longest_checked and roles.heads:
            check_length(block, known.name, arguments, keys, roles, division)
            known.longest_checked = length
        return roles

    def _join_outputs(
        self, known: _Block, roles: Roles, crossing: Crossing, call: attention.SplitCall, output: object
    ) -> object:
        def leave(keys: Keys, tensor: Tensor) -> Tensor:
            if keys not in roles.outputs and self.checks:
                raise refusal(known.name, self.ranks.size, f"it returns {dotted(keys)}, which its first call did not")
            axis = roles.outputs.get(keys)
            if axis is None:
                return tensor
            whole = _joined(tensor, crossing._replace(axis=axis, is_lazy=not known.ends_stack))
            if whole.grad_fn is not None:
                attention.repeat_in_backward(call, whole.grad_fn)
            return whole

        return map_by_keys(leave, output)

    def join_router_logits(self, logits: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Each layer's has a row for each of this rank's tokens, if the latest call was split."""
        if self._latest is None:
            return logits
        widths = [each.shape[-1] for each in logits]
        rows = torch.cat([each.flatten(0, -2) for each in logits], 1)
        joined = _joined(rows, Crossing(self._latest, 0)).split(widths, 1)
        return tuple(_shaped_like(own, whole) for own, whole in zip(logits, joined, strict=True))


def blocks_to_split(root: nn.Module) -> list[nn.Module]:
    """The model's repeated blocks. It raises a ValueError if there are none."""
    blocks = repeated_blocks(root)
    if not blocks:
        raise ValueError(_NO_BLOCKS.format(torch_compat.original_class(root).__name__))
    return blocks


def _shaped_like(own: Tensor, whole: Tensor) -> Tensor:
    return whole.contiguous() if own.ndim == 2 else whole.reshape(len(own), -1, whole.shape[-1])


def _joined(own: Tensor, crossing: Crossing) -> Tensor:
    """Join a tensor whose axis has this rank's tokens, or those of each sample in turn."""
    axis = crossing.axis
    tokens = crossing.division.own_length
    if own.shape[axis] == tokens:
        return join(own, crossing)
    by_sample = own.unflatten(axis, (-1, tokens))
    return join(by_sample, crossing._replace(axis=axis + 1, is_lazy=False)).flatten(axis, axis + 1)


def _is_training(block: nn.Module) -> bool:
    """Whether a backward pass may go through this call, or through its repetition by a reentrant checkpoint."""
    if torch_compat.is_transforming() or torch_compat.is_recording_program():
        return False
    return torch.is_grad_enabled() or (block.training and torch_compat.in_autograd_function())


@dataclass
class _OpenCall:
    """A block's call that has begun."""

    arguments: Arguments
    join_outputs: Callable[[object], object] = lambda output: output
    contexts: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @torch_compat.never_compiled
    def close(self) -> None:
        self.contexts.close()

    @torch_compat.never_compiled
    def whole(self, output: object) -> object:
        return self.join_outputs(output)


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _forward(
    block: nn.Module, stock: Callable[..., object], splitter: TokenSplitter, known: _Block, /, *args: Any, **kwargs: Any
) -> object:
    """If the user compiles the model, the block's own code is compiled, and ours is not."""
    call = splitter.enter(block, known, (args, kwargs))
    try:
        output = stock(*call.arguments[0], **call.arguments[1])
    finally:
        call.close()
    return call.whole(output)


def _with_all_router_logits(
    model: nn.Module, stock: Callable[..., Any], splitter: TokenSplitter, /, *args: Any, **kwargs: Any
) -> object:
    """Transformers collects them by hooks inside the blocks."""
    output = stock(*args, **kwargs)
    if isinstance(output, Mapping) and output.get("router_logits"):
        output["router_logits"] = splitter.join_router_logits(output["router_logits"])  # type: ignore[index]
    return output
