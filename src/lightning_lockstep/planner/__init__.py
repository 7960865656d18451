"""Predicts a training step's memory and time, and chooses how to shard.

`step.py` says what a step runs. `tracer.py` runs it once on fake tensors, and `meter.py` records what it allocates.
`footprint.py` and `passes.py` add what a way of sharding holds and sends, and `speeds.py` turns that into time.
`predictor.py` puts those together for any options, and `choice.py` compares the options.
"""
