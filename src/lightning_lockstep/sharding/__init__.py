"""A module under FSDP2. `setup/` shards it, `model.py` and `running/` run its steps, and `tensors/` has its shards."""
