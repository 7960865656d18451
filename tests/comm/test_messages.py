"""What comes from the store or a socket is read as plain data, unless the call carries the user's own objects."""

import enum
import os
import pickle
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from lightning_lockstep import parcels
from lightning_lockstep.checkpoint import load_checkpoint, participants
from lightning_lockstep.comm import LockstepError, messages
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.layout import Box
from lightning_lockstep.planner.speeds import Speeds
from tests.checkpoint.helpers import save, sharded, version
from tests.support.platforms import on
from tests.support.ranks import rank, run_ranks
from tests.support.training import make_fabric


class Colour(str, enum.Enum):
    RED = "red"


class Name(str):
    pass


@dataclass(frozen=True)
class Tile:
    number: int


class MakesFolder:
    """Unpickling it has an effect that a test can see."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path, 0o777, True)


ATOMS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(),
    st.binary(),
    st.sampled_from([torch.bfloat16, torch.Size([2, 3]), Colour.RED, np.int32(7), np.float64(0.5), np.str_("a")]),
    st.sampled_from([Box((0, 1), (2, 3)), Speeds(flops=1.0), Counter(a=2), frozenset({b"a"}), range(3), 1j]),
)
PLAIN = st.recursive(ATOMS, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(PLAIN)
def test_plain_data_comes_back_with_its_types(value):
    assert repr(messages.loads(messages.dumps_if_plain(value))) == repr(value)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int64, torch.complex64])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_arrays_are_plain_data(dtype, shape):
    tensor = torch.full(shape, 3).to(dtype)
    array = np.full(shape, 3, np.uint32)
    tensor_back, array_back = messages.loads(messages.dumps_if_plain((tensor, array)))
    torch.testing.assert_close(tensor_back, tensor)
    np.testing.assert_array_equal(array_back, array, strict=True)


def test_a_subclass_of_a_string_travels_as_its_value():
    assert repr(messages.loads(messages.dumps([Name("a")]))) == "['a']"
    assert messages.dumps_if_plain([Name("a")]) is None


@pytest.mark.parametrize("value", [Tile(1), print, Box, np.array([None]), torch.nn.Linear(1, 1), Path("a")])
def test_anything_else_is_refused(value):
    assert messages.dumps_if_plain(value) is None
    with pytest.raises(messages.NotPlain):
        messages.loads(messages.dumps(value))


@pytest.mark.parametrize("named", [(__name__, "Tile"), ("lightning_lockstep.comm.health", "Health"), ("this", "s")])
def test_a_message_builds_only_our_own_message_types(named):
    class Named:
        def __reduce__(self):
            return messages._message, (*named, {})

    with pytest.raises(messages.NotPlain):
        messages.loads(pickle.dumps(Named()))


def test_equal_messages_are_decoded_once(monkeypatch):
    decoded = []
    loads = messages.loads
    monkeypatch.setattr(messages, "loads", lambda data: decoded.append(data) or loads(data))
    values = [(0, {}), (1, {})] * 500
    assert messages.loads_each(list(map(messages.dumps, values))) == values
    assert len(decoded) == 2


@on("cpu", "native")
def test_only_calls_for_the_users_objects_open_a_full_pickle(tmp_path):
    def work():
        fabric = make_fabric("ddp")
        context = ParallelContext.current()
        group = participants.all_ranks("a test")
        mine = MakesFolder(tmp_path / "made") if rank() else None
        calls = [
            lambda: context.control.sync("a test", mine),
            lambda: context.control.try_sync("a test", mine),
            lambda: group.gather_objects(mine),
            lambda: participants.gather_results(group, "A test", lambda: mine),
            lambda: parcels.gather(context, context.dims.batch, "a test", [mine, "x" * 9000]),
        ]
        for call in calls:
            with pytest.raises(messages.NotPlain, match="makedirs"):
                call()
        with pytest.raises(Exception, match="only plain data"):
            participants.collect_plain(group, "A test", lambda: mine)
        assert not (tmp_path / "made").exists()
        assert fabric.broadcast(Tile(rank()), 1) == Tile(1)

    run_ranks(2, work)


class Tiles:
    def __len__(self):
        return 8

    def __getitem__(self, tile):
        return tile.number if isinstance(tile, Tile) else int(tile)


class Sampler:
    def __init__(self, make_item):
        self.make_item = make_item

    def __len__(self):
        return 8

    def __iter__(self):
        return (self.make_item(number) for number in torch.randperm(8).tolist())


def test_an_order_is_opened_as_a_full_pickle_only_where_the_sampler_yields_objects(tmp_path):
    def work():
        fabric = make_fabric("ddp")

        def read(make_item):
            return torch.cat(list(fabric.setup_dataloaders(DataLoader(Tiles(), 2, sampler=Sampler(make_item)))))

        shares = [read(make_item).tolist() for make_item in (Tile, np.int64, torch.tensor)]
        sampler = Sampler(int)
        loader = fabric.setup_dataloaders(DataLoader(Tiles(), 2, sampler=sampler))
        if rank():
            with pytest.raises(LockstepError, match="not plain data"):
                next(iter(loader.sampler))
        else:
            sampler.make_item = lambda number: MakesFolder(tmp_path / str(number))
            next(iter(loader.sampler))
        fabric.barrier()
        return shares

    for first, second in zip(*run_ranks(2, work), strict=True):
        assert sorted(first + second) == list(range(8))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("form", ["full", "sharded"])
def test_a_checkpoint_may_have_the_users_objects_as_keys(tmp_path, form):
    def work():
        weight = sharded(version(1))["state_dict"]["layer0"]
        save({"state_dict": {"weight": weight}, "own": {Tile(1): weight + 1}}, tmp_path / "a", form)

    run_ranks(2, work)
    own = load_checkpoint(tmp_path / "a", weights_only=False)["own"]
    assert torch.equal(own[Tile(1)], version(1)["state_dict"]["layer0"] + 1)
