"""Writes each operation on the meta device into its tensors' histories. See Note [Histories]."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_lockstep import torch_compat
from lightning_lockstep.control.places import callers_named
from lightning_lockstep.sharding.setup.meta.file_reads import involves_file
from lightning_lockstep.sharding.setup.meta.functions import call_without_shortcuts
from lightning_lockstep.sharding.setup.meta.history import (
    Contents,
    MetaView,
    Operation,
    RandomSource,
    RealInput,
    is_recordable,
    living_histories,
    operations_behind,
    values_of,
)
from lightning_lockstep.trees import leaves_of_type, map_type

# These operators write their first argument without reading it.
_RANDOM_FILLS = {"uniform_", "normal_", "random_", "bernoulli_", "exponential_", "log_normal_", "cauchy_", "geometric_"}
_FILLS = {"fill_", "zero_", "copy_", *_RANDOM_FILLS}

# The code of each `reset_parameters` that has written to a recorded tensor.
recorded_resets: weakref.WeakSet[CodeType] = weakref.WeakSet()


class _Draw(NamedTuple):
    """An operation that drew from the device's global generator, and the state in which it left that."""

    operation: Operation
    state_after: Tensor


class MetaRecorder:
    """Records for a model that would have been built on `device`."""

    current: "MetaRecorder | None" = None

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.set_up_at = 0  # the number of the first operation after the last set-up of one of its models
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
        """Record an initialiser, and take it back if all that it writes was written in the same way before.

        What comes from a file stays as it is.
        """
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
        loaded = {history for _, history in writes if involves_file(history)}
        for operation, history in writes:
            if history in loaded:
                history.writes.remove(operation)
        writes = [(operation, history) for operation, history in writes if history not in loaded]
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

        written = torch_compat.written_arguments(operator, args, kwargs)
        changed = list(filter(is_recordable, written))
        if inputs and written and not any(tensor.is_meta for tensor in written):
            return _write_into_real_tensors(self._describe(operator, args, kwargs, [], {}), args, kwargs)
        try:
            result = operator(*args, **kwargs)
        except RuntimeError:  # it has no meta kernel, its result's shape depends on values, or an argument is real
            reading = self._describe(operator, args, kwargs, [], {})
            if len(written) > 1 or not inputs or not reading.reads_known_values:
                raise
            if not changed and not all(tensor.is_meta for tensor in leaves_of_type((args, kwargs), Tensor)):
                return reading.call_with_values()
            result = reading.call_for_shapes()
            if changed and result is not None:
                result = changed[0]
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
        return Operation(operator, args, kwargs, self.device, reads, list(map(MetaView.of, changed)), results)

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
        recorded_resets.update(callers_named("reset_parameters"))
        if self._trial is not None:
            self._trial.append(operation)


def _stand_in(tensor: Tensor) -> MetaView | RealInput:
    if is_recordable(tensor):
        return MetaView.of(tensor)
    if tensor.device.type == "meta":  # a sparse one
        return MetaView.of(torch.empty(0, device="meta"))
    return RealInput(tensor)


def _write_into_real_tensors(reading: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operation that writes from meta tensors into real ones. torch would do nothing."""
    if any(view.history.contents in (Contents.UNRECORDED, Contents.LOST) for view in reading.reads):
        raise RuntimeError(
            "A real tensor is to get the values of one that was made on the meta device outside "
            "init_module(empty_init=True), and that has none. Make that tensor inside the block, or on CPU."
        )
    device = torch_compat.written_arguments(reading.operator, args, kwargs)[0].device

    def real(tensor: Tensor) -> Tensor:
        return values_of(MetaView.of(tensor)).to(device) if is_recordable(tensor) else tensor

    args, kwargs = map_type((args, kwargs), Tensor, real)
    return reading.operator(*args, **kwargs)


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
        return Contents.UNRECORDED if view.history.contents is Contents.UNRECORDED else Contents.LOST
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
