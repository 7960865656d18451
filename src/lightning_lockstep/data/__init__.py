"""Which rank gets which samples and which random numbers, and where a loader is in its pass."""
