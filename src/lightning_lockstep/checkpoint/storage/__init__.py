"""Where a checkpoint goes, and how it gets there whole."""
