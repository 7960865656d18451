"""What is saved comes back, through us and through torch's and Lightning's own readers."""

import copy
import os
import pickle
import zipfile
from collections import OrderedDict

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.fabric.utilities.load import _load_distributed_checkpoint
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from lightning_lockstep.checkpoint import CheckpointError, load_checkpoint, saving
from lightning_lockstep.checkpoint.loading import open_checkpoint
from lightning_lockstep.checkpoint.participants import all_ranks, alone
from lightning_lockstep.checkpoint.pieces import piece_of
from lightning_lockstep.checkpoint.storage.location import Location
from lightning_lockstep.checkpoint.stored import copy_into
from tests.checkpoint.helpers import FORMS, assert_same, save, sharded, version
from tests.support.ranks import rank, run_ranks

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.bool, torch.complex64, torch.uint16]


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    tensor = (torch.rand([2, *shape], generator=generator) * 9).to(draw(st.sampled_from(DTYPES)))[1]
    return tensor.mT if tensor.ndim > 1 and draw(st.booleans()) else tensor


keys = st.sampled_from(["a", "b", "a.b", "0", 0, 1, "é"])
trees = st.recursive(
    tensors() | st.integers() | st.none() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=8,
)


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(bulk=trees, other=trees)
def test_any_tree_comes_back(tmp_path_factory, form, bulk, other):
    path = tmp_path_factory.getbasetemp() / f"tree-{form}.ckpt"
    checkpoint = {"other": other, "state_dict": bulk}
    save(checkpoint, path, form)
    assert_same(load_checkpoint(path), checkpoint)
    if form == "full":
        assert_same(torch.load(path, weights_only=True), checkpoint)


@pytest.mark.parametrize("form", FORMS)
def test_ties_versions_and_unusual_tensors_survive(tmp_path, form):
    tied = torch.randn(300, 300)
    state = torch.nn.BatchNorm1d(2).state_dict()
    state.update(one=tied, two=tied.detach(), sparse=torch.eye(3).to_sparse())
    checkpoint = {"state_dict": state, "parameter": torch.nn.Parameter(torch.ones(2))}
    save(checkpoint, tmp_path / "a", form)
    loaded = load_checkpoint(tmp_path / "a")
    assert_same(loaded, checkpoint)
    assert loaded["state_dict"]["one"] is loaded["state_dict"]["two"]
    assert loaded["state_dict"]._metadata == state._metadata
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < 1.2 * tied.nbytes


def test_the_file_is_a_sound_zip_archive_with_aligned_tensors(tmp_path):
    save(version(1), tmp_path / "a.ckpt", "full")
    assert zipfile.ZipFile(tmp_path / "a.ckpt").testzip() is None
    mapped = torch.load(tmp_path / "a.ckpt", mmap=True)
    assert [tensor.data_ptr() % 64 for tensor in mapped["state_dict"].values()] == [0] * 4


def _save_every_layout(folder):
    torch.manual_seed(0)
    line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    layouts = [(line, [placement]) for placement in (Shard(0), Shard(1), Replicate())]
    layouts += [(grid, pair) for pair in ([Replicate(), Shard(0)], [Shard(0), Shard(1)], [Shard(0), Shard(0)])]
    whole, spread = OrderedDict(), OrderedDict()
    for shape in [(1, 1), (3, 5), (9, 2, 3), (8, 8), (0, 3)]:
        for number, (mesh, placements) in enumerate(layouts):
            whole[f"{shape} {number}"] = tensor = torch.randn(shape)
            spread[f"{shape} {number}"] = distribute_tensor(tensor, mesh, placements, src_data_rank=None)
    for form in FORMS:
        save({"state_dict": spread, "extra": [spread["(3, 5) 0"]]}, folder / form, form)
        stored = list(open_checkpoint(folder / form, all_ranks("load"), True)["state_dict"].values())
        for source, expected in zip(stored, whole.values(), strict=True):
            for mesh, placements in layouts:
                target = distribute_tensor(torch.zeros_like(expected), mesh, placements, src_data_rank=None)
                wanted = distribute_tensor(expected, mesh, placements, src_data_rank=None).to_local()
                assert piece_of(copy_into(target, source)).local.flatten().tolist() == wanted.flatten().tolist()
    by_torch = {"state_dict": {key: torch.zeros_like(value) for key, value in spread.items()}}
    dcp.load(by_torch, checkpoint_id=folder / "sharded")
    assert all(torch.equal(by_torch["state_dict"][key].to_local(), spread[key].to_local()) for key in spread)
    return whole


def test_any_layout_loads_into_any_other(tmp_path):
    whole = run_ranks(4, _save_every_layout, tmp_path)[0]
    expected = {"state_dict": whole, "extra": [whole["(3, 5) 0"]]}
    for form in FORMS:
        assert_same(load_checkpoint(tmp_path / form), expected)
    assert_same(torch.load(tmp_path / "full"), expected)
    by_lightning = _load_distributed_checkpoint(tmp_path / "sharded")
    assert_same(by_lightning, {**expected, "state_dict": dict(whole)})
    dcp_to_torch_save(tmp_path / "sharded", tmp_path / "by_torch")
    assert_same(torch.load(tmp_path / "by_torch")["state_dict"], dict(whole))


def _save_what_ranks_disagree_on(folder):
    state = {f"same{i}": torch.full((1000,), float(i)) for i in range(4)}
    state |= {f"differs{i}": torch.full((2,), float(rank())) for i in range(4)}
    save({"state_dict": state}, folder / f"named-by-rank-{rank()}", "sharded")
    partial = sharded(version(1))
    if rank() == 1:
        del partial["state_dict"]["layer1"]
    for form in FORMS:
        with pytest.raises(CheckpointError, match=r"state_dict\.layer1 is sharded, but not every rank"):
            save(partial, folder / "partial", form)
        with pytest.raises(CheckpointError, match="inside an object"):
            save({"object": Holder(partial["state_dict"]["layer0"])}, folder / "partial", form)


class Holder:
    def __init__(self, value):
        self.value = value


def test_ranks_share_what_they_agree_on_and_rank_0_decides_the_rest(tmp_path):
    run_ranks(2, _save_what_ranks_disagree_on, tmp_path)
    assert os.listdir(tmp_path) == ["named-by-rank-0"]
    state = load_checkpoint(tmp_path / "named-by-rank-0")["state_dict"]
    assert [state[f"differs{i}"].tolist() for i in range(4)] == [[0, 0]] * 4
    sizes = [file.stat().st_size for file in (tmp_path / "named-by-rank-0").glob("*__*")]
    assert len(sizes) == 2 and all(8000 < size < 16000 for size in sizes)


@pytest.mark.parametrize("form", FORMS)
def test_tensors_on_disk_behave_as_tensors(tmp_path, form):
    expected = version(1, rows=3000)["state_dict"]
    save({"state_dict": expected}, tmp_path / "a", form)
    state = open_checkpoint(tmp_path / "a", alone(), True)["state_dict"]
    assert_same(copy.deepcopy(state), expected)
    state = open_checkpoint(tmp_path / "a", alone(), True)["state_dict"]
    assert_same(pickle.loads(pickle.dumps(state)), expected)
    assert_same(torch.cat([state["layer0"], state["layer1"]]), torch.cat([expected["layer0"], expected["layer1"]]))
    assert state["plain"].numpy().tolist() == state["plain"].tolist() == [1, 1, 1]
    state = open_checkpoint(tmp_path / "a", alone(), True)["state_dict"]
    for tensors in (state, expected):
        tensors["layer0"][2000] = 0
        tensors["layer1"].data.mul_(2)
        tensors["layer2"].copy_(tensors["layer0"])
    for _ in range(2):  # giving pages back must not lose the edits
        assert_same({key: copy_into(torch.empty_like(expected[key]), state[key]) for key in state}, expected)
    assert_same(load_checkpoint(tmp_path / "a")["state_dict"], version(1, rows=3000)["state_dict"])


@pytest.mark.parametrize("form", FORMS)
def test_fsspec_urls(form):
    url = f"memory://{form}/last.ckpt"
    for number, as_form in enumerate([form, form, *FORMS, form]):
        save(version(number), url, as_form)
        assert_same(load_checkpoint(url), version(number))
    location = Location.of(url)
    assert location.parent.children() == ["last.ckpt"]
    saving.remove(url)
    assert not location.exists()
