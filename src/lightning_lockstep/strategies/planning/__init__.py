"""The planner, applied to a LightningModule and inside a run."""
