"""Large libraries are imported for the tests that need them, which run last. Until then no fork carries them."""

import gc
import importlib
import sys

import pytest

imports = pytest.mark.imports.with_args
hugging_face = imports("peft", "transformers.models.gpt2.modeling_gpt2", "transformers.models.llama.modeling_llama")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: bool(item.get_closest_marker("imports")) or "s3" in item.fixturenames)


def pytest_runtest_setup(item):
    """In pytest's own process, or each rank would take seconds to do it."""
    for name in (name for mark in item.iter_markers("imports") for name in mark.args):
        if name not in sys.modules:
            importlib.import_module(name)
            gc.freeze()
