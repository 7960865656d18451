"""Predicts a training step's memory and time, and chooses how to shard.

`step.py` says what a step runs. `rehearsal.py` runs it once without data, and `meter.py` records what it allocates.
`layout.py` adds what a way of sharding holds and sends, `speeds.py` turns that into time, and `choice.py` compares.
"""
