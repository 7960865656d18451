"""PowerSGD on bare ranks, against the paper's algorithm in one process."""

import copy
import io
import math
import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

from lightning_lockstep.compression import PowerSGD, ledger, powersgd
from tests.support.ranks import open_world, run_ranks
from tests.support.scenarios import run_scenarios

CPU = torch.device("cpu")
MATRICES = {"a": (37, 21), "twin": (37, 21), "conv": (32, 3, 3, 3), "wide": (19, 130)}
SHAPES = {**MATRICES, "bias": (37,), "small": (4, 5), "scalar": (), "no rows": (0, 9)}


def fresh(**options):
    return PowerSGD(**{"rank": 2, "warmup_steps": 0, **options})


def gradients(step, rank, shapes=SHAPES):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def mean_gradients(step, group):
    everyones = [gradients(step, rank) for rank in range(group.size)]
    return {name: torch.stack([theirs[name] for theirs in everyones]).double().mean(0) for name in SHAPES}


def backward(compressor, tensors, group, buckets=None, scale=None, unused=()):
    compressor.begin_backward(None if scale is None else torch.tensor(scale))
    for names in buckets or [tensors]:
        compressor.all_reduce({name: tensors[name] for name in names}, group)
    compressor.end_backward(unused)
    return tensors


def train(compressor, steps, group):
    return [backward(compressor, gradients(step, group.rank), group) for step in steps]


def state(compressor):
    return copy.deepcopy({"residuals": compressor.residuals, "directions": compressor.state_dict()["directions"]})


def summed_residual(compressor, name, group):
    return sum(group.gather_objects(compressor.residuals[name])).double()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_near(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance)


def follows_the_paper(group):
    compressor = fresh()
    starts = gradients(99, 0, {name: (2, math.prod(shape[1:])) for name, shape in MATRICES.items()})
    compressor.load_state_dict({"steps": 0, "directions": starts})
    errors = dict.fromkeys(MATRICES, 0)
    for step in range(6):
        starts = compressor.state_dict()["directions"]
        (results,) = train(compressor, [step], group)
        for theirs in group.gather_objects(results):
            assert_same(theirs, results)
        for name, mean in mean_gradients(step, group).items():
            if name not in MATRICES:
                assert_near(results[name], mean, 1e-6)
                continue
            matrix = mean.flatten(1) + errors[name]
            p = torch.linalg.qr(matrix @ starts[name].double().T).Q
            q = matrix.T @ p
            errors[name] = matrix - p @ q.T
            assert_near(results[name].flatten(1), p @ q.T)
            assert_near(summed_residual(compressor, name, group).flatten(1), errors[name])
            warm = compressor.state_dict()["directions"][name].double()
            assert_near(warm.T @ warm, q @ q.pinverse(), 2e-3)
    assert compressor.residuals.keys() == MATRICES.keys()


def any_company_gives_the_same_bits(group):
    draw = random.Random(0)
    for case in range(8):
        sizes = [(rows, draw.randint(30, 300)) for rows in (draw.randint(30, 300), 16 * draw.randint(2, 20))]
        shapes = {str(i): draw.choice([*sizes, (draw.randint(1, 9),)]) for i in range(7)}
        options = {"rank": draw.randint(1, 7), "factor_dtype": draw.choice([None, "fp16", "bf16"])}
        steady, shuffled = fresh(**options), fresh(**options)
        for step in range(case, case + 3):
            tensors = gradients(step, group.rank, shapes)
            names, cut = draw.sample(list(shapes), len(shapes)), draw.randrange(len(shapes))
            # As in a bucket, a gradient starts wherever the last one ended.
            flat = torch.cat([tensors[name].flatten() for name in names])
            slots = dict(zip(names, flat.split([tensors[name].numel() for name in names]), strict=True))
            views = {name: slots[name].view(shape) for name, shape in shapes.items()}
            assert_same(backward(shuffled, views, group, [names[:cut], names[cut:]]), backward(steady, tensors, group))
        assert_same(state(shuffled), state(steady))


def an_inf_leaves_no_trace(group):
    for name, bad, dtype in [("a", math.inf, None), ("wide", math.nan, "fp16"), ("bias", -math.inf, "bf16")]:
        compressor, undisturbed = fresh(factor_dtype=dtype), fresh(factor_dtype=dtype)
        for step in range(3):
            before, spoilt = state(compressor), gradients(50, group.rank)
            if group.rank == group.size - 1:
                spoilt[name].view(-1)[5] = bad
            backward(compressor, spoilt, group, [[key] for key in SHAPES])
            assert not spoilt[name].isfinite().all()
            if step:
                assert_same(state(compressor), before)
            results = train(compressor, [step], group)
            assert_same(results, train(undisturbed, [step], group))


def the_loss_scale_may_change(group):
    plain, scaled = fresh(), fresh()
    for step, scale in enumerate([65536.0, 2.0, 1024.0, 0.25]):
        tensors = {name: gradient * scale for name, gradient in gradients(step, group.rank).items()}
        results = {name: result / scale for name, result in backward(scaled, tensors, group, scale=scale).items()}
        assert_same(results, train(plain, [step], group)[0])
        assert_same(state(scaled), state(plain))


def unused_parameters_keep_their_state(group):
    compressor = fresh()
    train(compressor, range(2), group)
    before, stale = state(compressor), gradients(2, group.rank)
    stale["a"].fill_(math.nan)
    backward(compressor, stale, group, unused=["a", "conv"])
    for kind, tensors in state(compressor).items():
        assert {name for name in MATRICES if torch.equal(tensors[name], before[kind][name])} == {"a", "conv"}
    backward(compressor, gradients(3, group.rank), group, unused=list(SHAPES))


def zeros_do_not_blind_it(group):
    compressor = fresh()
    assert not backward(compressor, {"w": torch.zeros(40, 40)}, group)["w"].any()
    # Each corner is orthogonal to all that came before.
    for corner, magnitude in [(slice(30, 40), 1.0), (slice(10, 20), 3.0)]:
        sparse = torch.zeros(40, 40)
        sparse[corner, corner] = magnitude
        assert_near(backward(compressor, {"w": sparse.clone()}, group)["w"], sparse, 1e-2)
    for magnitude in (1e-25, 1e25):
        flat = torch.full((40, 40), magnitude)
        assert_near(backward(fresh(), {"w": flat.clone()}, group)["w"] / magnitude, torch.ones(40, 40))


def nothing_is_lost(group):
    """What was applied plus what is held back is what came in, however it came."""
    for dtype, options, tolerance in [
        (torch.float32, {}, 1e-4),
        (torch.float64, {}, 1e-10),
        (torch.bfloat16, {}, 0.15),
        (torch.float32, {"factor_dtype": "fp16"}, 0.02),
        (torch.float32, {"factor_dtype": "bf16"}, 0.15),
    ]:
        compressor, owed = fresh(**options), 0
        for step in range(4):
            compressor.begin_backward(None)
            for again in range(2):
                gradient = gradients(2 * step + again, group.rank)["conv"].to(dtype)
                gradient = gradient.contiguous(memory_format=torch.channels_last) if step == 2 else gradient
                owed += sum(theirs.double() for theirs in group.gather_objects(gradient)) / group.size
                with torch.autocast("cpu"):
                    compressor.all_reduce({"conv": gradient}, group)
                owed -= gradient
            compressor.end_backward(())
        assert owed.abs().max() > 2
        assert_near(summed_residual(compressor, "conv", group), owed, tolerance)


def resumes(group):
    original, resumed, file = fresh(warmup_steps=2), fresh(warmup_steps=2), io.BytesIO()
    train(original, range(4), group)
    torch.save((original.state_dict(), original.residuals), file)

    def restore(compressor):
        saved, residuals = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        compressor.load_state_dict(saved)
        compressor.residuals.update(residuals)
        return compressor

    held_back = summed_residual(original, "a", group)
    assert_same(train(restore(resumed), range(4, 7), group), train(original, range(4, 7), group))
    for rank in (3, 20):  # at 20 nothing is compressed any more
        other = restore(fresh(rank=rank))
        applied = train(other, [4], group)[0]["a"]
        assert_near(applied + summed_residual(other, "a", group), mean_gradients(4, group)["a"] + held_back)
    with pytest.raises(ValueError, match="belongs to another model"):
        backward(restore(fresh()), {"a": torch.ones(50, 50)}, group)


def sends_factors_after_the_warmup(group):
    random_state = torch.get_rng_state()
    for dtype, factor_bytes in [(None, 4 * 2 * 300), ("bf16", 2 * 2 * 300)]:
        compressor = fresh(warmup_steps=2, factor_dtype=dtype)
        for expected in [4 * 100 * 200, 4 * 100 * 200, factor_bytes]:
            before = group.bytes_sent
            backward(compressor, {"w": torch.ones(100, 200), "b": torch.ones(100)}, group)
            assert group.bytes_sent - before == pytest.approx(group.all_reduce_bytes(expected + 400), abs=3)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not torch.equal(*(train(fresh(seed=seed), [0], group)[0]["a"] for seed in (0, 1)))


def an_abandoned_backward_leaves_no_trace(group):
    compressor = fresh()
    compressor.begin_backward(None)
    compressor.all_reduce(gradients(9, group.rank), group)
    assert_same(train(compressor, range(2), group), train(fresh(), range(2), group))


SCENARIOS = [
    follows_the_paper,
    any_company_gives_the_same_bits,
    an_inf_leaves_no_trace,
    the_loss_scale_may_change,
    unused_parameters_keep_their_state,
    zeros_do_not_blind_it,
    nothing_is_lost,
    resumes,
    sends_factors_after_the_warmup,
    an_abandoned_backward_leaves_no_trace,
]


@pytest.mark.sample(2)
@pytest.mark.parametrize(("size", "shared_memory", "as_on_gpu"), [(1, True, False), (2, False, True), (3, True, False)])
def test_powersgd(size, shared_memory, as_on_gpu):
    def main():
        if as_on_gpu:
            ledger._free_to_read = lambda flag: False
        group = open_world(shared_memory=shared_memory).group(CPU)
        run_scenarios(SCENARIOS, group)

    run_ranks(size, main)


def test_from_the_same_directions_it_gives_what_torchs_hook_gives():
    def main():
        powersgd._NUDGE = 0.0
        group, compressor, theirs = open_world().group(CPU), fresh(rank=4), PowerSGDState(None, 4, 2)
        ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(50, 64, bias=False, dtype=torch.float64))
        ddp.register_comm_hook(theirs, powerSGD_hook)
        for step in range(20):
            gradient = gradients(step, group.rank, {"w": (64, 50)})["w"].double()
            ddp.zero_grad()
            ddp(torch.eye(50, dtype=torch.float64)).backward(gradient.T)
            if step == 2:
                compressor.load_state_dict({"steps": 0, "directions": {"w": theirs.q_memory_dict[0].view(50, 4).T}})
                compressor.residuals["w"] = theirs.error_dict[0].view(64, 50) / group.size
            elif step > 2:
                assert_near(backward(compressor, {"w": gradient}, group)["w"], ddp.module.weight.grad, 1e-8)

    run_ranks(2, main)


def test_an_inf_in_one_shard_leaves_the_others_clean():
    def main():
        replicas, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        group, compressor = open_world().group(CPU, replicas), fresh()
        train(compressor, range(2), group)
        before, tensors = state(compressor), gradients(2, group.rank)
        if dist.get_rank() == 3:
            tensors["a"][0, 0] = math.inf
        backward(compressor, tensors, group)
        assert_same(state(compressor), before)
        return bool(tensors["a"].isfinite().all())

    assert run_ranks(4, main) == [True, False, True, False]


def test_no_value_is_read_back_from_a_device():
    """Meta tensors have no values, so any look at one raises."""

    def main():
        group = open_world().group(CPU)
        compressor = fresh(factor_dtype="fp16")
        for _ in range(2):
            backward(compressor, {name: torch.empty(shape, device="meta") for name, shape in SHAPES.items()}, group)
        return {residual.device.type for residual in compressor.residuals.values()}

    assert run_ranks(1, main) == [{"meta"}]
