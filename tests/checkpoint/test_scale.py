"""What a save costs does not grow with the ranks, and sharing its work never changes what is saved."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_lockstep.checkpoint import assignment as layout
from lightning_lockstep.checkpoint import load_checkpoint
from lightning_lockstep.checkpoint.participants import all_ranks
from lightning_lockstep.checksums import checksums
from tests.checkpoint.helpers import assert_same, save, sharded, version, whole_number
from tests.support.platforms import everywhere, on
from tests.support.ranks import device, rank, run_ranks


@on("cpu", "native")
def test_each_shard_is_sent_once(tmp_path):
    def work():
        stats = all_ranks("counting").stats
        checkpoint, before = sharded(version(1, rows=40_000)), stats.bytes
        save(checkpoint, tmp_path / "a", "full")
        return stats.bytes - before

    assert 0.7 < sum(run_ranks(4, work)) / (tmp_path / "a").stat().st_size < 0.77
    assert whole_number(tmp_path / "a", rows=40_000) == 1


def test_rank_0_plans_once_for_each_layout(tmp_path):
    def work():
        assignments, assign = [], layout._assign
        layout._kept.clear()
        layout._assign = lambda *args: assignments.append(args) or assign(*args)
        counts = []
        for number, rows in enumerate([7, 7, 9, 7, 7]):
            checkpoint = sharded(version(number, rows))
            if number == 4 and rank() == 1:
                del checkpoint["state_dict"]["plain"]
            save(checkpoint, tmp_path / str(number), "sharded")
            assert whole_number(tmp_path / str(number), rows=rows) == number
            counts.append(len(assignments))
        return counts

    assert run_ranks(2, work) == [[1, 1, 2, 2, 3], [0] * 5]


@everywhere
def test_plain_tensors_with_equal_sums_are_rank_0s(tmp_path):
    def state(shift):
        tensors = [torch.arange(6000).roll(shift), torch.tensor([1.0, 2.0, 3.0, 4.0]) * (1 - 2 * shift)]
        return {f"{index} {copy}": each.clone() for index, each in enumerate(tensors) for copy in range(4)}

    def work():
        save(
            {"state_dict": {key: value.to(device()) for key, value in state(rank()).items()}}, tmp_path / "a", "sharded"
        )

    run_ranks(2, work)
    assert_same(load_checkpoint(tmp_path / "a")["state_dict"], state(0))


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(size=st.sampled_from([1, 7, 8, 2**18 + 4]), data=st.data())
def test_any_flipped_bits_change_the_hash(size, data):
    original = torch.arange(size + 1).to(torch.uint8)[1:]
    changed, bit = original.clone(), 1 << data.draw(st.integers(0, 7))
    for place in data.draw(st.sets(st.integers(0, size - 1), min_size=1, max_size=2)):
        changed[place] ^= bit
    same, also, other = checksums([original, original.clone(), changed])
    assert same == also != other


def test_a_rank_that_cannot_read_its_shard_fails_the_save_on_all(tmp_path, monkeypatch):
    def work():
        save(sharded(version(1)), tmp_path / "a", "full")
        with monkeypatch.context() as broken, pytest.raises(Exception, match="division by zero"):
            if rank() == 1:
                broken.setattr("lightning_lockstep.checkpoint.contents.TensorEntry.supplied", lambda entry: 1 / 0)
            save(sharded(version(2, rows=400_000)), tmp_path / "a", "full")
        assert whole_number(tmp_path / "a") == 1
        save(sharded(version(3)), tmp_path / "a", "full")

    run_ranks(3, work)
