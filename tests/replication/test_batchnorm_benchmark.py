"""The contestants of BatchNorm's benchmark compute what their names say."""

import pytest

from benchmarks.runner import run_in_turns
from benchmarks.suites import enter
from benchmarks.works import NARROW_CONVNET


@pytest.mark.slow
def test_the_peer_trains_as_we_do_and_per_rank_statistics_as_lightning_does():
    methods = ("ddp", "lightning-ddp-synced", "ddp-per-rank", "lightning-ddp")
    results = run_in_turns(enter(*methods, work=NARROW_CONVNET), 1, 0)
    ours, peer, per_rank, lightning = (results[method].turns[0].loss for method in methods)
    assert ours == pytest.approx(peer, abs=1e-3)
    assert per_rank == pytest.approx(lightning, abs=1e-5)
    assert ours != pytest.approx(per_rank, abs=1e-3)
