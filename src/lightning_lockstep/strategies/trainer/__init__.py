"""The strategies for the Trainer. `loop.py` says what happens in which order."""
