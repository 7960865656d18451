"""A sharded model's forward and backward passes. FSDP2 gathers and reduces, and we steer it by its public calls.

`unit.py` has a unit's state, `forward.py` its forward hooks, and `calls.py` the record of each call. `exits.py` and
`route.py` find where a backward pass needs a unit, and `backward.py` runs that pass. `gathering.py` and `reducing.py`
carry the collectives. `experts.py` trains a unit of experts without them.
"""
