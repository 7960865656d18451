"""16-bit casts on bare ranks, against the mean in double precision."""

import math
import random

import pytest
import torch

from lightning_lockstep.compression import make_compressor
from tests.support.ranks import open_world, run_ranks
from tests.support.scenarios import run_scenarios

# A rounding on the way out and one on the way back, each of half the last place.
PRECISION = {"fp16": 2 * 2.0**-11, "bf16": 2 * 2.0**-8}


def everyones(shape, magnitude, size, seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(size, *shape, generator=generator, dtype=torch.float64) * magnitude).to(dtype)


def assert_mean(result, inputs, name):
    inputs = inputs.double()
    allowed = PRECISION[name] * inputs.abs().mean(0) + 2.0**-38 * (inputs.abs().max() if inputs.numel() else 0)
    assert ((result - inputs.mean(0)).abs() <= allowed).all()


def means_of_any_shape_and_magnitude(name, group):
    cast, draw = make_compressor(name), random.Random(0)
    for case in range(25):
        dtype = draw.choice([torch.float32, torch.float64])
        shapes = [[draw.choice([0, 1, 3, 50]) for _ in range(draw.randrange(3))] for _ in range(draw.randrange(5))]
        inputs = {
            str(i): everyones(shape, 10.0 ** draw.randint(-30, 30), group.size, case + i, dtype)
            for i, shape in enumerate(shapes)
        }
        together = {key: tensor[group.rank].clone() for key, tensor in inputs.items()}
        cast.all_reduce(together, group)
        for key, tensor in inputs.items():
            assert_mean(together[key], tensor, name)
            alone = tensor[group.rank].clone()
            cast.all_reduce({key: alone}, group)
            assert all(torch.equal(theirs, together[key]) for theirs in group.gather_objects(alone))

        length = draw.choice([0, 1, 1023, 1024, 1025, 5000])
        flat = everyones((group.size, length), 10.0 ** draw.randint(-30, 30), group.size, case, dtype)
        output = torch.empty(length, dtype=dtype)
        cast.reduce_scatter(output, flat[group.rank].flatten().clone(), group)
        assert_mean(output, flat[:, group.rank], name)


def both_collectives(cast, values, group):
    """The mean of `values`, by all-reduce and by reduce-scatter."""
    reduced, scattered = values.clone(), torch.empty_like(values)
    cast.all_reduce({"weight": reduced}, group)
    cast.reduce_scatter(scattered, values.repeat(group.size), group)
    return reduced, scattered


def extremes_survive(name, group):
    cast, first = make_compressor(name), group.rank == 0
    for mine, mean in [
        (60000.0, 60000.0),
        (1e5 if first else 0.0, 1e5 / group.size),
        (3e38 if first and name == "fp16" else 0.0, 3e38 / group.size if name == "fp16" else 0.0),
        (1e-12 if first else 0.0, 1e-12 / group.size),
        (0.0, 0.0),
    ]:
        for result in both_collectives(cast, torch.full((7,), mine), group):
            torch.testing.assert_close(result, torch.full((7,), mean), rtol=PRECISION[name], atol=0)
    loud_and_quiet = torch.cat([torch.full((1024,), 1e8), torch.full((1024,), 1e-20)])
    scattered = both_collectives(cast, loud_and_quiet, group)[1]
    torch.testing.assert_close(scattered, loud_and_quiet, rtol=PRECISION[name], atol=0)


def infs_show_everywhere(name, group):
    for bad in (math.inf, -math.inf, math.nan):
        values = torch.ones(2000)
        values[1500] = bad if group.rank == group.size - 1 else 1
        assert not any(result[1500].isfinite() for result in both_collectives(make_compressor(name), values, group))


def other_dtypes(name, group):
    short = everyones((100,), 1, group.size, 0, torch.bfloat16)[group.rank]
    expected = short.clone()
    group.all_reduce(expected, "mean")
    assert all(torch.equal(result, expected) for result in both_collectives(make_compressor(name), short, group))
    pairs = everyones((100, 2), 1, group.size, 0)
    for result in both_collectives(make_compressor(name), torch.view_as_complex(pairs[group.rank]), group):
        assert_mean(torch.view_as_real(result), pairs, name)


def half_the_bytes(name, group):
    cast, values = make_compressor(name), torch.ones(group.size * 10_000)
    for send, dense in [
        (lambda: cast.all_reduce({"weight": values}, group), group.all_reduce_bytes(values.nbytes)),
        (lambda: cast.reduce_scatter(torch.empty(10_000), values, group), 40_000 * (group.size - 1)),
    ]:
        before = group.bytes_sent
        send()
        assert 0.5 * dense <= group.bytes_sent - before <= 0.503 * dense


SCENARIOS = [
    means_of_any_shape_and_magnitude,
    extremes_survive,
    infs_show_everywhere,
    other_dtypes,
    half_the_bytes,
]


@pytest.mark.parametrize(("size", "shared_memory"), [(1, True), (2, False), (3, True)])
def test_casts(size, shared_memory):
    def main():
        group = open_world(shared_memory=shared_memory).group(torch.device("cpu"))
        for name in PRECISION:
            run_scenarios(SCENARIOS, name, group)

    run_ranks(size, main)
