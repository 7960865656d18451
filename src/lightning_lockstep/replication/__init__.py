"""A module whose parameters every rank holds whole: DDP, and what a sharded model shares with it."""
