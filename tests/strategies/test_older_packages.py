"""An old `pytorch-lightning` beside `lightning`. Each case needs an interpreter that has imported neither."""

import os
import subprocess
import sys

import pytest

# As much of the old packages as we touch.
STRATEGIES = """
class Registry(dict):
    def register(self, name, strategy, override=False):
        self[name] = strategy

StrategyRegistry = STRATEGY_REGISTRY = Registry()
"""
PROGRAM = """
import sys
import lightning as L
import pytest
{first}
import lightning_lockstep as lockstep

lockstep.register()
assert type(L.Trainer(accelerator="cpu", devices=2, strategy="ddp").strategy) is lockstep.DDPStrategy
assert ("pytorch_lightning" in sys.modules) == bool("{first}")

from pytorch_lightning.strategies import StrategyRegistry
from pytorch_lightning.strategies.parallel import ParallelStrategy

for use in (
    ParallelStrategy,
    StrategyRegistry["lockstep_ddp"],
    lambda: lockstep.pytorch_lightning,
    lambda: lockstep.lightning_fabric,
):
    with pytest.raises((ImportError, RuntimeError), match=r"work with \\w+ 1.9.5. Run `pip install 'pytorch-lightning"):
        use()
lockstep.unregister()
ParallelStrategy()
"""


@pytest.mark.parametrize("first", ["", pytest.param("import pytorch_lightning", marks=pytest.mark.slow)])
def test_it_is_left_alone_and_refused_only_where_it_is_used(tmp_path, first):
    files = {"pytorch_lightning-1.9.5.dist-info/METADATA": "Name: pytorch-lightning\nVersion: 1.9.5\n"}
    for package in ("pytorch_lightning", "lightning_fabric"):
        files[f"{package}/__init__.py"] = ""
        files[f"{package}/strategies/__init__.py"] = STRATEGIES
        files[f"{package}/strategies/parallel.py"] = "class ParallelStrategy: pass"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-c", PROGRAM.format(first=first)]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
