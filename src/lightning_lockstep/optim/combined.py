"""Several optimizers as one."""

import itertools
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, NoReturn

import torch
from torch.optim import LBFGS, Optimizer

# The key in a state dict for what belongs to each part as a whole, and to no parameter or group.
_REST = "of_each_optimizer"


def _only_on_a_part(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError("A CombinedOptimizer has no groups and no state of its own. Do this to one of its `optimizers`.")


class CombinedOptimizer(Optimizer):
    """Steps several optimizers, each with parameters of its own, and is one optimizer to all other code.

    `param_groups` and `state` are theirs, in their order. Give a scheduler this optimizer, not its parts.
    """

    optimizers: tuple[Optimizer, ...]

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        parts = () if isinstance(optimizers, Optimizer) else tuple(optimizers)
        if not parts or not all(isinstance(part, Optimizer) for part in parts):
            raise TypeError("CombinedOptimizer takes a list of optimizers, such as [muon, adamw].")
        if any(isinstance(part, LBFGS) for part in parts):
            raise ValueError("LBFGS evaluates the loss many times a step, so it cannot be combined. Use it alone.")
        # Schedulers take a key in `defaults` to mean that every group has it.
        common = {key: value for key, value in parts[0].defaults.items() if all(key in p.defaults for p in parts)}
        self.__setstate__({"optimizers": parts, "defaults": common})  # torch's `__init__` would make groups of its own
        self._refuse_overlap()

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers, "defaults": self.defaults}

    def __repr__(self) -> str:
        return f"CombinedOptimizer({list(self.optimizers)!r})"

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return _Groups(group for part in self.optimizers for group in part.param_groups)

    @property
    def state(self) -> MutableMapping[Any, Any]:  # type: ignore[override]
        return _States(self.optimizers)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._refuse_overlap()  # a part may have got a new group
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for part in self.optimizers:
            part.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in self.optimizers:
            part.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """Return the parts' states, in the form that one optimizer with all these groups would have."""
        state: dict[int, Any] = {}
        groups = []
        rest = []
        numbers = itertools.count()
        for part in self.optimizers:
            own = part.state_dict()
            renumbered = {old: next(numbers) for group in own["param_groups"] for old in group["params"]}
            groups += [{**group, "params": [renumbered[n] for n in group["params"]]} for group in own["param_groups"]]
            state |= {renumbered[key]: value for key, value in own["state"].items() if key in renumbered}
            of_no_parameter = {key: value for key, value in own["state"].items() if key not in renumbered}
            rest.append({**own, "state": of_no_parameter, "param_groups": []})
        return {"state": state, "param_groups": groups, _REST: rest}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved_sizes = [len(group["params"]) for group in state_dict["param_groups"]]
        sizes = [len(group["params"]) for group in self.param_groups]
        if saved_sizes != sizes or len(state_dict.get(_REST, ())) != len(self.optimizers):
            raise ValueError(
                f"The state is not that of a CombinedOptimizer of {len(self.optimizers)} optimizers with groups of "
                f"{sizes} parameters. Build the optimizers as they were when it was saved, or load only the weights."
            )
        saved_groups = iter(state_dict["param_groups"])
        saved = state_dict["state"]
        for part, rest in zip(self.optimizers, state_dict[_REST], strict=True):
            groups = list(itertools.islice(saved_groups, len(part.param_groups)))
            numbers = {old: new for new, old in enumerate(old for group in groups for old in group["params"])}
            state = {new: saved[old] for old, new in numbers.items() if old in saved} | rest["state"]
            groups = [{**group, "params": [numbers[old] for old in group["params"]]} for group in groups]
            part.load_state_dict({**rest, "state": state, "param_groups": groups})

    def train(self) -> None:
        """Put the parts that have modes, as schedule-free ones do, into training mode."""
        for part in self.optimizers:
            if hasattr(part, "train"):
                part.train()

    def eval(self) -> None:
        for part in self.optimizers:
            if hasattr(part, "eval"):
                part.eval()

    add_param_group = _only_on_a_part
    register_state_dict_pre_hook = _only_on_a_part
    register_state_dict_post_hook = _only_on_a_part
    register_load_state_dict_pre_hook = _only_on_a_part
    register_load_state_dict_post_hook = _only_on_a_part

    def _refuse_overlap(self) -> None:
        owners: dict[int, int] = {}
        for index, part in enumerate(self.optimizers):
            for parameter in parameters_of(part):
                first = owners.setdefault(id(parameter), index)
                if first != index:
                    raise ValueError(
                        f"A parameter of shape {tuple(parameter.shape)} is in optimizer {first} "
                        f"({type(self.optimizers[first]).__name__}) and in optimizer {index} ({type(part).__name__}), "
                        "and would be updated twice. Give each parameter to one of them."
                    )


class _Groups(list[dict[str, Any]]):
    """The groups of all parts. The list is made anew for each use, so it refuses changes, which would be lost."""

    append = _only_on_a_part
    extend = _only_on_a_part
    insert = _only_on_a_part
    pop = _only_on_a_part
    remove = _only_on_a_part
    clear = _only_on_a_part
    __setitem__ = _only_on_a_part
    __delitem__ = _only_on_a_part

    def __reduce__(self) -> tuple[object, ...]:
        return list, (list(self),)


class _States(MutableMapping[Any, Any]):
    """The states of all parts, as one mapping. Reads and writes go to the part that has the parameter."""

    def __init__(self, optimizers: tuple[Optimizer, ...]) -> None:
        self._optimizers = optimizers

    def _home(self, key: Any) -> MutableMapping[Any, Any]:
        holding = (part for part in self._optimizers if key in part.state)
        owning = (part for part in self._optimizers if any(key is parameter for parameter in parameters_of(part)))
        part = next(itertools.chain(holding, owning), None)
        if part is None:
            raise KeyError(key)
        return part.state

    def __contains__(self, key: object) -> bool:
        return any(key in part.state for part in self._optimizers)

    def get(self, key: Any, default: Any = None) -> Any:
        return self._home(key)[key] if key in self else default

    def __getitem__(self, key: Any) -> Any:
        return self._home(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._home(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._home(key)[key]

    def __iter__(self) -> Iterator[Any]:
        return (key for part in self._optimizers for key in part.state)

    def __len__(self) -> int:
        return sum(len(part.state) for part in self._optimizers)


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that do the work: the parts of a `CombinedOptimizer`, or else the optimizer itself."""
    if isinstance(optimizer, CombinedOptimizer):
        return [inner for part in optimizer.optimizers for inner in parts_of(part)]
    return [optimizer]


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
