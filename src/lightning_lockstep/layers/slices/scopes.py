"""Decides for each call of a sharded model's split layers whether it is split.

Note [Scopes]
A *scope* is a module that takes and returns whole tensors: a repeated block, or else the smallest module around a
column and a row layer, or a layer such as an embedding by itself. Its layers hold slices only in a call of the scope
that trains. So the ranks need to be in step only there, and the check of gradients sees all code that meets a slice.

A call without gradients gathers the scope's whole weights. One rank may make it alone, and with inputs of its own.
Any other use meets the sharded parameters, which act as whole ones. See Note [Slices].
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.layers.slices.check import check_scope
from lightning_lockstep.layers.slices.exchange import ConnectedLayerRanks, LayerRanks
from lightning_lockstep.layers.slices.plans import Scope, SplitPlan
from lightning_lockstep.layers.slices.styles import DrawSwitch, Splitting
from lightning_lockstep.layers.tokens.arguments import Arguments
from lightning_lockstep.sharding.model import ShardedModel
from lightning_lockstep.sharding.plain import has_foreign_method
from lightning_lockstep.sharding.running.calls import Purpose
from lightning_lockstep.sharding.running.forward import OurHooks
from lightning_lockstep.sharding.running.slices import Form, SplitWeights
from lightning_lockstep.sharding.running.weights import SplitParameter
from lightning_lockstep.sharding.tensors.gathering import service_of
from lightning_lockstep.trees import graph_tensors


class SplitRun(NamedTuple):
    """What a run lends to the split layers."""

    # Called with the arguments of the first scope in a pass.
    compare_inputs: Callable[[object], None]
    # Called with the gradient of the first scope's output that a backward pass comes to, and with a checksum of the
    # random numbers that the forward pass has drawn.
    compare_gradients: Callable[[Tensor, int], None]
    draws: DrawSwitch
    # A checksum of the generator's state.
    random_state: Callable[[], int]
    # Called when a scope has passed its check.
    note_split: Callable[[], None]


class SplitModel:
    """The scopes of one sharded model. Outside a `run` nothing is split, as the ranks may have different inputs."""

    def __init__(self, model: ShardedModel, plan: SplitPlan, ranks: ConnectedLayerRanks, splittings: list[Splitting]):
        """Every rank calls it, once the plan's parameters have been sliced and sharded."""
        self.ranks = ranks
        self.run: SplitRun | None = None
        self._first_scope: Scope | None = None
        self._first_random_state = 0
        # The checksum of what the latest forward pass has drawn, until its backward pass has compared it.
        self._drawn: int | None = None
        for parameter in plan.partial:
            _mark(parameter, SplitParameter(ranks.sum, lambda whole: whole / ranks.size, is_partial=True))
        for parameter, dim in plan.cuts.items():
            join = functools.partial(_joined, ranks, dim, parameter.shape[dim])
            _mark(parameter, SplitParameter(join, functools.partial(ranks.own_part, dim=dim)))
        hooks = [ScopeHooks(self, *pair) for pair in zip(plan.scopes, splittings, strict=True)]
        model.context.control.add_sharded(model, [ranks, *(each.weights for each in hooks)])

    def before_scope(self, run: SplitRun, scope: Scope, arguments: Arguments) -> None:
        """Make sure that the ranks have come here together, and with the same inputs."""
        self.ranks.announce(f"the split layers of {scope.name}")
        self._first_scope = self._first_scope or scope
        if self._first_scope is scope:
            run.compare_inputs(arguments)
            self._first_random_state = run.random_state()

    def after_scope(self, output: object) -> None:
        """Have the backward pass make sure that the ranks have computed the same loss."""
        first = next(iter(graph_tensors(output)), None)
        if self.run is not None and type(first) is Tensor:  # a hook would make divided tokens or deferred logits whole
            has_drawn = self.run.random_state() != self._first_random_state
            self._drawn = self._first_random_state if has_drawn else 0
            first.register_hook(self._compare_once)

    def _compare_once(self, gradient: Tensor | None) -> None:
        drawn, self._drawn = self._drawn, None
        if drawn is not None and self.run is not None and gradient is not None:
            self.run.compare_gradients(gradient, drawn)


def _mark(parameter: nn.Parameter, split: SplitParameter) -> None:
    service = service_of(parameter)
    assert service is not None
    service.unit.weights.mark_split(service, split)


def _joined(ranks: LayerRanks, dim: int, length: int, own: Tensor) -> Tensor:
    return ranks.join(own.movedim(dim, -1), length).movedim(-1, dim).contiguous()


class ScopeHooks(OurHooks):
    """The forward hooks of one scope. They lie inside those of its unit, and its module keeps them alive."""

    def __init__(self, model: SplitModel, scope: Scope, splitting: Splitting) -> None:
        self.model = model
        self.scope = scope
        self._splitting = splitting
        self._is_block = scope.layers[0].layer is not scope.module
        self._configs = [each.config for each in scope.module.modules() if hasattr(each, "config")][:1]
        self._parameters = list(scope.module.parameters())
        layers = [inner for split in scope.layers for inner in split.layer.modules()]
        self.weights = SplitWeights(scope.name, scope.module, layers)
        # For each setting that has been checked: whether the ranks draw their own numbers between the split layers.
        self._checked: dict[object, bool] = {}
        self._outer_forms: list[Form] = []
        scope.module.register_forward_pre_hook(self._before, with_kwargs=True)
        scope.module.register_forward_hook(self._after, prepend=True, always_call=True)

    @torch_compat.never_compiled
    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        outer = self.weights.form
        self._outer_forms.append(outer)
        if outer is not Form.SHARDS:  # it calls itself
            return
        form = self._form_for(module, kwargs)
        if form is Form.SLICES and not torch_compat.in_backward():
            self._prepare((args, kwargs))
        self.weights.hold(form)

    @torch_compat.never_compiled
    def _after(self, module: nn.Module, args: object, output: object) -> None:
        if self._outer_forms and self._outer_forms.pop() is Form.SHARDS:  # an earlier hook may have raised
            self._splitting.end_slices()
            if self.weights.form is Form.SLICES and not torch_compat.in_backward():
                self.model.after_scope(output)
            self._splitting.forget_input()
            self.weights.release()

    def _form_for(self, module: nn.Module, kwargs: dict[str, Any]) -> Form:
        if not self.weights.are_at_hand or torch_compat.is_transforming():
            return Form.SHARDS
        if has_foreign_method(module, "forward") and self.weights.is_root:  # Lightning runs a whole step as `forward`
            return Form.SHARDS
        if Purpose.now() is Purpose.INFERENCE:
            return Form.WHOLE
        # Transformers collects the heads' attention weights from inside the block.
        by_default = any(getattr(config, "output_attentions", False) is True for config in self._configs)
        shows_heads = self._is_block and (kwargs.get("output_attentions") or by_default)
        return Form.SHARDS if self.model.run is None or shows_heads else Form.SLICES

    def _prepare(self, arguments: Arguments) -> None:
        """Get ready for a split call. The plan is checked for each kind of call that is new."""
        model = self.model
        run = model.run
        assert run is not None
        model.before_scope(run, self.scope, arguments)
        with torch_compat.without_subclass_hooks():
            trains = tuple(parameter.requires_grad for parameter in self._parameters)
        args, kwargs = arguments
        switches = tuple(pair for pair in (*enumerate(args), *kwargs.items()) if isinstance(pair[1], bool))
        setting = (self.scope.module.training, trains, switches)
        if setting not in self._checked:
            self._checked[setting] = check_scope(self.scope, arguments, model.ranks)
        run.note_split()
        self._splitting.draws = run.draws if self._checked[setting] else None


def split_model_of(root: nn.Module) -> SplitModel | None:
    return next((hooks.model for module in root.modules() for hooks in _hooks_of(module)), None)


def _hooks_of(module: nn.Module) -> list[ScopeHooks]:
    owners = (getattr(hook, "__self__", None) for hook in torch_compat.forward_pre_hooks(module))
    return [owner for owner in owners if isinstance(owner, ScopeHooks)]
