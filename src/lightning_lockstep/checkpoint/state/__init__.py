"""What the state of a module, an optimizer, a compressor, a loader and a generator is."""
