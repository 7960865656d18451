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
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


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


def anchors(page):
    """As GitHub makes them of the headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    return [link for link in re.findall(r"\]\((?!https?:)([^)]+)", page.read_text()) if not leads_somewhere(link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_a_link_to_a_missing_page_or_heading_is_found(tmp_path):
    good, bad = ["a.md", "#torchs-hooks", "a.md#torchs-hooks"], ["b.md", "#gone", "a.md#gone", "#comment"]
    links = " ".join(f"[text]({link})" for link in good + bad)
    (page := tmp_path / "a.md").write_text(f"## Torch's `hooks`\n\n```sh\n# comment\n```\n\n{links}\n")
    assert broken_links(page) == bad
