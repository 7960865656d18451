"""The `compression` argument."""

import pickle

import jsonargparse
import pytest
import torch

from lightning_lockstep.compression import Compressor, PowerSGD, make_compressor


def test_names():
    assert make_compressor(None) is None
    assert [make_compressor(name).scatters for name in ("fp16", "bf16", "powersgd")] == [True, True, False]


def test_an_instance_is_copied_and_pickles():
    original = PowerSGD(rank=7, factor_dtype="bf16")
    copied = make_compressor(original)
    copied.residuals["weight"] = torch.ones(1)
    assert not original.residuals
    assert repr(pickle.loads(pickle.dumps(copied))) == repr(original) != repr(PowerSGD())


@pytest.mark.parametrize(("spec", "error"), [("fp8", ValueError), ("", ValueError), (PowerSGD, TypeError)])
def test_a_wrong_choice_lists_the_right_ones(spec, error):
    with pytest.raises(error, match="'fp16', 'bf16', 'int8', 'powersgd', an instance"):
        make_compressor(spec)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rank", 0),
        ("rank", 2.0),
        ("rank", True),
        ("warmup_steps", -1),
        ("seed", None),
        ("min_compression", 0.5),
        ("min_compression", float("nan")),
        ("factor_dtype", "int8"),
    ],
)
def test_powersgd_checks_its_arguments(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        PowerSGD(**{name: value})


def test_powersgd_from_yaml():
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--compression", type=str | Compressor | None)
    config = parser.parse_string("""
        compression:
          class_path: lightning_lockstep.compression.PowerSGD
          init_args: {rank: 8, warmup_steps: 3, min_compression: 4, factor_dtype: fp16}
    """)
    expected = PowerSGD(8, 3, min_compression=4.0, factor_dtype="fp16")
    assert repr(parser.instantiate(config).compression) == repr(expected)
