"""Counts each sample once, although the ranks get unequal numbers of them.

`batches.py` runs a batch that does not divide among the ranks, `turns.py` keeps the evaluation loops together, and
`spare.py` and `collected.py` hide a stand-in that must run all the same. `gathers.py`, `direct_calls.py` and
`predictions.py` join what the ranks have computed.
"""
