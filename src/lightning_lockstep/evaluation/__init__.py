"""Evaluation and prediction that count each sample once, although the ranks get unequal numbers of them.

`padding.py` takes the repeated rows out, `turns.py` keeps the loops together, and `spare.py` hides a batch that must
run all the same. `gathers.py`, `direct_calls.py` and `predictions.py` join what the ranks have computed.
"""
