"""The walks through nested containers."""

from collections import OrderedDict, UserDict, namedtuple
from types import SimpleNamespace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_lockstep.trees import graph_tensors, leaves, leaves_of_type, map_type, search

Pair = namedtuple("Pair", "first second")
trees = st.recursive(
    st.integers() | st.text(max_size=1),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.text(max_size=1), inner, max_size=3).map(OrderedDict)
    ),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(trees)
def test_mapping_changes_the_chosen_leaves_and_nothing_else(tree):
    mapped = map_type(tree, int, float)
    assert [keys for keys, _ in leaves(mapped)] == [keys for keys, _ in leaves(tree)]
    assert leaves_of_type(mapped, float) == list(map(float, leaves_of_type(tree, int)))
    assert leaves_of_type(mapped, str) == leaves_of_type(tree, str)
    assert (mapped is tree) == (not leaves_of_type(tree, int))
    assert type(mapped) is (float if isinstance(tree, int) else type(tree))


def test_only_the_search_for_outputs_looks_into_objects():
    """A batch may refer to something as large as a vocabulary."""
    inside, outside = (torch.ones(1, requires_grad=True) * 2 for _ in range(2))
    value = UserDict(first=[outside, torch.ones(1)], second=SimpleNamespace(tensor=inside))
    assert len(list(search(value, torch.Tensor, depth=4))) == 2
    assert list(map(id, graph_tensors(value))) == [id(outside), id(inside)]
