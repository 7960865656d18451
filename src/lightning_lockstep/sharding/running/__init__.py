"""A sharded model's forward and backward passes. FSDP2 gathers and reduces, and we steer it by its public calls.

`unit.py` has a unit's state and its forward hooks, and `passes.py` the record of each call. `exits.py` ties a call's
results to `backward.py`, which runs the backward pass. `gathering.py` and `reducing.py` carry FSDP2's collectives.
"""
