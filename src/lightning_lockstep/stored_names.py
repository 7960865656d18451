"""Keeps the names that stored pickles hold loading, after their code has moved.

A checkpoint's hyperparameters, or a model that was saved whole, name classes and functions by their module.
`tests/checkpoint/test_stored_names.py` loads each such name.
"""

import sys
from types import ModuleType

from lightning_lockstep.control import Safeguards
from lightning_lockstep.numerics.metrics import sync_metric

_MOVED: dict[str, object] = {
    "agreement.safeguards.Safeguards": Safeguards,
    "adapters.lightning_compat.metrics._sync": sync_metric,
}


def provide_old_modules() -> None:
    """Put a module that holds only those names in the place of each one that is gone."""
    for path, value in _MOVED.items():
        *packages, name = path.split(".")
        module_name = "lightning_lockstep"
        for package in packages:
            module_name += f".{package}"
            module = sys.modules.setdefault(module_name, ModuleType(module_name))
        setattr(module, name, value)
