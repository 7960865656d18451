"""The Python in the README and the manual runs, page by page, on two ranks."""

import re
from pathlib import Path

import lightning as L
import pytest
import torch

import lightning_lockstep as lockstep
from tests.support.ranks import run_ranks
from tests.support.training import Block, Net, Task, loader, make_fabric

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_code_runs(page):
    def work():
        torch.cuda.device_count = lambda: 0  # the pages leave the accelerator to Lightning
        names = {"L": L, "torch": torch, "lockstep": lockstep, "Net": Net, "Block": Block, "__name__": "page"}
        for block in blocks(page):
            names |= {"model": Task(), "train_loader": loader(12)}
            if "fabric.load(" in block:
                fabric = make_fabric("fsdp")
                model, optimizer = fabric.setup(task := Task(), task.configure_optimizers())
                state = {"model": model, "optimizer": optimizer, "loader": fabric.setup_dataloaders(loader())}
                fabric.save("last.ckpt", state | {"step": 0})
                names |= state | {"fabric": fabric}
            exec(compile(block, page.name, "exec"), names)

    run_ranks(2, work)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
