"""One process's result, computed once for all the cases of a test that differ only in how the ranks work."""

import copy
import itertools

from tests.support.ranks import in_process

_MEAN_NOTHING_TO_ONE_PROCESS = {"platform", "kind", "size", "options"}

_results = {}
_case = _calls = None


def begin(test):
    global _case, _calls
    parameters = test.callspec.params if hasattr(test, "callspec") else {}
    telling = {name: value for name, value in parameters.items() if name not in _MEAN_NOTHING_TO_ONE_PROCESS}
    _case, _calls = (test.function, repr(telling)), itertools.count()


def oracle(function, *args):
    """A test may ask for several, always in the same order."""
    key = (_case, next(_calls))
    if key not in _results:
        _results[key] = in_process(function, *args)
    return copy.deepcopy(_results[key])
