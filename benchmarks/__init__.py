"""Times the strategies against their peers. Run `python -m benchmarks --help`."""
