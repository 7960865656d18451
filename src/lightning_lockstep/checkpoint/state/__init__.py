"""Takes and restores the state of a module, an optimizer and a compressor."""
