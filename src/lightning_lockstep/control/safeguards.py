"""The switches for everything that we check and Lightning does not."""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Safeguards:
    """What the ranks agree on. Switching one off brings back Lightning's behaviour, hangs included.

    Args:
        match_calls: Raise when ranks are in different collective calls, and let sharded ranks serve each other's
            uneven evaluation.
        even_batches: End an epoch with the rank that has the fewest batches, and stop, requeue and validate together.
        keep_order: Split the order that a loader's sampler has in one process, instead of shuffling it anew.
        skip_together: Skip a batch on all ranks when `training_step` returns None on one.
        exact_evaluation: Evaluate each sample once, instead of padding the set to a multiple of the world size.
        match_logs: Match synced `self.log` values and torchmetrics by name, not by order.
        compare_models: Raise at set-up if ranks built different models.
        sync_buffers: Give all ranks rank 0's buffers before evaluating and saving.
        exact_resume: Restore each rank's random state and place in the epoch from a checkpoint.
        watch_ranks: End the job when a rank dies or raises, and name ranks that are late.
        warn_after: The seconds that a rank waits before it names the late ones.
    """

    match_calls: bool = True
    even_batches: bool = True
    keep_order: bool = True
    skip_together: bool = True
    exact_evaluation: bool = True
    match_logs: bool = True
    compare_models: bool = True
    sync_buffers: bool = True
    exact_resume: bool = True
    watch_ranks: bool = True
    warn_after: float = 60.0

    def __post_init__(self) -> None:
        if not self.warn_after > 0:
            raise ValueError(f"warn_after must be a positive number of seconds, not {self.warn_after!r}.")
        if self.exact_evaluation and not (self.match_calls and self.match_logs):
            raise ValueError(
                "Exact evaluation gives ranks unequal numbers of batches, which needs match_calls and match_logs. "
                "Pass exact_evaluation=False as well."
            )

    @classmethod
    def off(cls) -> "Safeguards":
        return cls(**{field.name: False for field in fields(cls) if field.default is True})
