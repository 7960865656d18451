"""8-bit gradients: the message format, error feedback, and training in every mode."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_lockstep.compression.wire import Payload, Wire
from lightning_lockstep.strategies.models import compressor_of
from tests.compression.test_strategies import EVENTFUL, agreed
from tests.compression.training import FRONTS, Job, distance, make_strategy, train, train_alone
from tests.support.oracles import oracle
from tests.support.platforms import everywhere, on
from tests.support.ranks import device, rank, run_ranks, world_size
from tests.support.training import shard

DTYPES = st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16])
slow = pytest.mark.slow


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 700), DTYPES, st.booleans(), st.integers(-4, 3)), min_size=1, max_size=4))
def test_a_message_misses_half_a_step_at_most_and_says_by_how_much(specs):
    generator = torch.Generator().manual_seed(0)
    payloads = [Payload.of((9, 9) if is_matrix else (9,), numel, dtype) for numel, dtype, is_matrix, _ in specs]
    values = [
        (torch.randn(3, payload.numel, generator=generator) * 10.0**exponent).to(payload.dtype)
        for payload, (*_, exponent) in zip(payloads, specs, strict=True)
    ]
    errors = [
        v.to(p.working_dtype if p.is_quantised else p.dtype, copy=True) for v, p in zip(values, payloads, strict=True)
    ]
    wire = Wire(payloads)
    message = wire.write(errors, leave_errors=True)
    for slot, sent, error in zip(wire.slots, values, errors, strict=True):
        received = slot.read(message)
        if not slot.payload.is_quantised:
            assert torch.equal(received, sent)
            continue
        assert ((received - sent).abs() <= sent.abs().amax(1, keepdim=True).double() / 253.9).all()
        torch.testing.assert_close(received + error, sent.to(error.dtype), atol=0, rtol=1e-6)


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_what_is_not_finite_arrives_so_and_spoils_only_its_block(bad):
    wire, values = Wire([Payload.of((4, 256), 1024, torch.float32)]), torch.zeros(1, 1024)
    values[0, 300] = bad
    blocks = wire.slots[0].read(wire.write([values])).view(4, 256)
    assert not blocks[1].isfinite().any()
    assert not blocks[[0, 2, 3]].any()


@everywhere
@pytest.mark.parametrize(
    ("size", "nodes", "modes"),
    [
        (2, 1, ["DDP", "FULL_SHARD"]),
        pytest.param(3, 1, ["DDP", "SHARD_GRAD_OP", "NO_SHARD"], marks=slow),
        pytest.param(4, 2, ["DDP", "FULL_SHARD", "HYBRID_SHARD"], marks=slow),
    ],
)
def test_training_stays_near_one_process(size, nodes, modes):
    """Through accumulation, clipping, infs, a changing loss scale, and zero and missing gradients."""
    job = replace(EVENTFUL, nodes=nodes)

    def main():
        strategies = [(front, make_strategy(front, mode, compression="int8")) for mode in modes for front in FRONTS]
        results = [train(front, strategy, job) for front, strategy in strategies]
        ratios = [strategy.comm_stats.compression_ratio for _, strategy in strategies]
        assert min(ratios) > 3, ratios
        return results

    expected = oracle(train_alone, job)
    for result in agreed(run_ranks(size, main, nodes=nodes)):
        assert 1e-6 < distance(result, expected) < 3e-4


@pytest.mark.sample(1)
@on("network", "sim")
@pytest.mark.parametrize(("size", "nodes"), [(3, 1), (4, 2)])
def test_what_rounding_leaves_out_is_sent_later(size, nodes):
    """A small element beside a large one rounds to zero each time, unless its residual grows."""

    def main():
        totals = []
        for mode in ["FULL_SHARD", "NO_SHARD", *["HYBRID_SHARD"] * (nodes > 1)]:
            layer = shard(torch.nn.Linear(40, 7, bias=False), sharding_strategy=mode, compression="int8")
            inputs, total = torch.full((1, 40), 1e-3 * (rank() + 1), device=device()), 0
            inputs[0, ::20] = 4
            for _ in range(40):
                layer(inputs).sum().backward()
                total = total + layer.weight.grad.full_tensor()
                layer.zero_grad()
            assert compressor_of(layer).residuals
            totals.append(total[:, 1:20] / (40 * 1e-3 * (world_size() + 1) / 2))
        return totals

    for total in run_ranks(size, main, nodes=nodes)[0]:
        assert (total - 1).abs().max() < 0.45


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("size", "nodes", "mode"),
    [(3, 1, "DDP"), (4, 2, "FULL_SHARD"), pytest.param(4, 2, "HYBRID_SHARD", marks=slow)],
)
def test_a_resumed_run_continues_bit_for_bit(size, nodes, mode):
    job = Job(nodes=nodes)

    def main():
        for front, layout in zip(FRONTS, ["full", "sharded"], strict=True):

            def strategy(front=front, layout=layout):
                return make_strategy(front, mode, compression="int8", state_dict_type=layout)

            train(front, strategy(), replace(job, batches=3), save=f"{front}.ckpt")
            assert distance(train(front, strategy(), job, resume=f"{front}.ckpt"), train(front, strategy(), job)) == 0

    run_ranks(size, main, nodes=nodes)


@slow
def test_residuals_move_to_another_mode_and_world_size(tmp_path):
    def main(mode, job, **paths):
        return train("trainer", make_strategy("trainer", mode, compression="int8"), job, **paths)

    path = tmp_path / "a.ckpt"
    run_ranks(3, lambda: main("FULL_SHARD", Job(batches=3), save=path))
    for result in run_ranks(2, lambda: [main(mode, Job(), resume=path) for mode in ("DDP", "FULL_SHARD")])[0]:
        assert distance(result, oracle(train_alone, Job())) < 3e-4
