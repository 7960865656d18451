"""Predicts a training step's memory and time, and chooses how to shard.

`step.py` says what a step runs. `rehearsal.py` runs it once without data, and `meter.py` records what it allocates.
`layout.py` and `passes.py` add what a way of sharding holds and sends, and `speeds.py` turns that into time.
`predictor.py` puts those together for any options, and `choice.py` compares the options.
"""
