"""Writes each operation on the meta device into its tensors' histories. See Note [Histories]."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_lockstep import torch_compat
from lightning_lockstep.control.places import is_called_from
from lightning_lockstep.sharding.setup.meta.history import (
    Contents,
    MetaView,
    Operation,
    RandomSource,
    RealInput,
    is_recordable,
    living_histories,
    operations_behind,
)
from lightning_lockstep.trees import leaves, leaves_of_type, map_type

# These operators write their first argument without reading it.
_FILLS = {"fill_", "zero_", "copy_", "uniform_", "normal_", "random_", "bernoulli_", "exponential_", "log_normal_"}
# On the meta device these drop their data before any operator sees it.
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)


class _Draw(NamedTuple):
    """An operation that drew from the device's global generator, and the state in which it left that."""

    operation: Operation
    state_after: Tensor


class MetaRecorder:
    """Records for a model that would have been built on `device`."""

    current: "MetaRecorder | None" = None

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._source = RandomSource(device)
        self._draws: list[_Draw] = []
        self._draws_of_building = 0
        # The classes of its watched tensors, by their own. See Note [Watched tensors].
        self.watched_classes: dict[type[Tensor], type[Tensor]] = {}
        self._trial: list[Operation] | None = None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        if MetaRecorder.current is not None:
            yield
            return
        MetaRecorder.current = self
        try:
            with _FunctionWatch(), _OperatorWatch(self):
                yield
        finally:
            MetaRecorder.current = None

    def end_building(self) -> None:
        self._draws_of_building = len(self._draws)

    def run_unless_it_ran(self, initialiser: Callable[[], object]) -> None:
        """Record an initialiser, and take it back if all that it writes was written in the same way before."""
        state = self._source.get_state()
        draws = len(self._draws)
        trial: list[Operation] = []
        self._trial = trial
        try:
            with self.recording(), torch.no_grad():
                initialiser()
        finally:
            self._trial = None
        made = {view.history for operation in trial for view in operation.results.values()}
        writes = [(each, view.history) for each in trial for view in each.changes if view.history not in made]
        for operation, history in writes:
            if not any(old.number < trial[0].number and old.repeats(operation) for old in history.writes):
                return
        for operation, history in writes:
            history.writes.remove(operation)
        if writes:
            del self._draws[draws:]
            self._source.set_state(state)

    def take_back_unused_draws(self) -> None:
        """Leave out the random numbers of building, if the program has since replaced all of them.

        On one device `empty_init=True` draws none, so such a program's own initialisation gets the seed's first.
        """
        draws, self._draws = self._draws, []
        count, self._draws_of_building = self._draws_of_building, 0
        if not 0 < count < len(draws):
            return
        states_before = [*(draw.operation.random_state for draw in draws[1:]), self._source.get_state()]
        for draw, state in zip(draws, states_before, strict=True):
            if state is None or not torch.equal(draw.state_after, state):
                return  # the program has seeded or used the generator in between
        in_use = set(operations_behind(living_histories()))
        if any(draw.operation in in_use for draw in draws[:count]):
            return
        first_state = draws[0].operation.random_state
        assert first_state is not None
        self._source.set_state(first_state)
        with torch_compat.without_function_hooks():
            for draw in draws[count:]:
                draw.operation.draw()

    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call an operator, and record it if it writes on the meta device."""
        inputs = [tensor for tensor in leaves_of_type((args, kwargs), Tensor) if is_recordable(tensor)]
        if inputs and _leaves_meta_device(operator, kwargs):
            reading = self._describe(operator, args, kwargs, [], {})
            if reading.reads_known_values:
                return reading.call_with_values()

        changed = list(filter(is_recordable, torch_compat.written_arguments(operator, args, kwargs)))
        try:
            result = operator(*args, **kwargs)
        except NotImplementedError:  # it has no meta kernel, or its result's shape depends on values
            reading = self._describe(operator, args, kwargs, [], {})
            if changed or not inputs or not reading.reads_known_values:
                raise
            result = reading.call_for_shapes()
        if torch.Tag.inplace_view in operator.tags:
            return result
        storages = {tensor.untyped_storage() for tensor in inputs}
        results = {
            place: MetaView.of(tensor)
            for place, tensor in enumerate(leaves_of_type(result, Tensor))
            if is_recordable(tensor) and tensor.untyped_storage() not in storages
        }
        if changed or results:
            self._record(self._describe(operator, args, kwargs, changed, results))
        return result

    def _describe(
        self,
        operator: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        changed: list[Tensor],
        results: dict[int, MetaView],
    ) -> Operation:
        args, kwargs = map_type((args, kwargs), Tensor, _stand_in)
        name = torch_compat.operator_name(operator)
        ignores_first = name in _FILLS or name.endswith("_like") or name.startswith("new_")
        read_args = args[1:] if ignores_first else args
        read_kwargs = {key: value for key, value in kwargs.items() if key != "out"}
        reads = leaves_of_type((read_args, read_kwargs), MetaView)
        return Operation(operator, args, kwargs, self._device, reads, list(map(MetaView.of, changed)), results)

    def _record(self, operation: Operation) -> None:
        read = {view.history.contents for view in operation.reads}
        is_random = torch.Tag.nondeterministic_seeded in operation.operator.tags
        if is_random and read <= {Contents.KNOWN, Contents.EMPTY}:
            operation.draw()
            if operation.random_source == self._source:
                self._draws.append(_Draw(operation, self._source.get_state()))
        for view in operation.written:
            view.history.contents = _contents_after(operation, view, read)
            view.history.writes.append(operation)
        if self._trial is not None:
            self._trial.append(operation)


def _stand_in(tensor: Tensor) -> MetaView | RealInput:
    if is_recordable(tensor):
        return MetaView.of(tensor)
    if tensor.device.type == "meta":  # a sparse one
        return MetaView.of(torch.empty(0, device="meta"))
    return RealInput(tensor)


def _leaves_meta_device(operator: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the operator hands values out, as `item()` and `cpu()` do."""
    if torch_compat.copies_to_device(operator):
        return kwargs.get("device") is not None and kwargs["device"].type != "meta"
    return torch.Tag.data_dependent_output in operator.tags


def _contents_after(operation: Operation, view: MetaView, read: set[Contents]) -> Contents:
    sources = set(read)
    if not operation.replaces(view.history):
        sources.add(view.history.contents)
    if Contents.LOST in sources or {Contents.UNRECORDED, Contents.KNOWN} <= sources:
        return Contents.LOST
    if Contents.UNRECORDED in sources:
        return Contents.UNRECORDED
    if read == {Contents.EMPTY} or "empty" in torch_compat.operator_name(operation.operator):
        return Contents.EMPTY
    return Contents.KNOWN


class _OperatorWatch(torch_compat.DispatchMode):
    def __init__(self, recorder: MetaRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_compat.without_function_hooks():
            if any(map(torch_compat.is_traced_by_compiler, leaves_of_type((args, kwargs), Tensor))):
                return func(*args, **kwargs or {})  # DTensor finds shapes in this way
            if any(cls.__torch_dispatch__ is not Tensor.__torch_dispatch__ for cls in types):
                return NotImplemented  # the subclass runs, and its operators on plain tensors come here
            return self._recorder.call(func, args, kwargs or {})


class _FunctionWatch(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_without_shortcuts(func, args, kwargs or {})


def call_without_shortcuts(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a torch function so that all of its work reaches the operators. torch skips some on the meta device."""
    if function == Tensor.is_meta.__get__ and is_called_from("torch.nn.init"):  # type: ignore[attr-defined]
        return False  # or `trunc_normal_`, `orthogonal_` and others would return at once
    if function in _INDEXING and args[0].device.type == "meta":
        args = (args[0], _without_lists(args[1]), *args[2:])
    result = function(*args, **kwargs)
    if function in _FROM_DATA and is_recordable(result) and not isinstance(args[-1] if args else None, Tensor):
        with torch.no_grad():
            result.copy_(function(*args, **kwargs | {"device": "cpu"}))
    return result


def _without_lists(index: Any) -> Any:
    """Turn an index's lists of numbers into real tensors. torch would make meta tensors of them."""
    if isinstance(index, tuple):
        return tuple(_as_real_tensor(each) for each in index)
    is_flat = isinstance(index, list | range) and all(isinstance(each, int) for each in index)
    return _as_real_tensor(index) if is_flat else index  # torch reads a nested list as a tuple


def _as_real_tensor(index: Any) -> Any:
    numbers = [leaf for _, leaf in leaves(list(index))] if isinstance(index, list | range) else []
    is_numbers = len(numbers) > 0 and all(isinstance(each, int) for each in numbers)
    return torch.tensor(index, device="cpu") if is_numbers else index
