"""From a plain module to a sharded one. Begin at `build.py`, which makes the plan of `plan.py` and applies it."""
