"""A rank's random state, as checkpoints hold it."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning_utilities import apply_to_collection

from lightning_lockstep.data.randomness import keeping_random_state, random_state, set_random_state
from lightning_lockstep.trees import leaves

CPU = torch.device("cpu")


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64, np.random.Philox, np.random.SFC64])
@pytest.mark.parametrize("wrap", [np.random.Generator, np.random.RandomState])
def test_numpys_generators_go_on_from_a_state_of_few_leaves(kind, wrap):
    """Every rank's state is in the checkpoint, and a save visits each leaf."""
    loader = SimpleNamespace(generator=wrap(kind(0)))
    loader.generator.standard_normal(3)
    torch.save(state := random_state(CPU, [loader]), file := io.BytesIO())
    assert len(list(leaves(state))) < 40
    expected = loader.generator.standard_normal(700)
    set_random_state(torch.load(io.BytesIO(file.getvalue()), weights_only=True), CPU, [loader])
    assert (loader.generator.standard_normal(700) == expected).all()


def test_numpys_words_may_be_a_list_as_in_older_checkpoints():
    with keeping_random_state(CPU):
        state = random_state(CPU)
        expected = np.random.rand(700)
        state["numpy"] = apply_to_collection(state["numpy"], torch.Tensor, torch.Tensor.tolist)
        set_random_state(state, CPU)
        assert (np.random.rand(700) == expected).all()
