"""The files of a checkpoint: one file, or a folder of shards."""
