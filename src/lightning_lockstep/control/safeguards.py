"""The switches for everything that we check and Lightning does not."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

FINDINGS = (
    "same_batches",
    "other_data",
    "unsplit_loader",
    "repeated_rows",
    "unequal_counts",
    "coupled_loss",
    "batchnorm",
    "buffers",
    "step_in_backward",
    "same_random_numbers",
)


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
        match_logs: Match synced `self.log` values and torchmetrics by name, not by order, and sync monitored ones.
        compare_models: Raise at set-up if ranks built different models.
        sync_buffers: Give all ranks rank 0's buffers before evaluating and saving.
        exact_resume: Restore each rank's random state and place in the epoch from a checkpoint.
        watch_ranks: End the job when a rank dies or raises, and name ranks that are late.
        warn_after: The seconds that a rank waits before it names the late ones.
        weigh_losses: Weigh the means and sums in a loss, so that each item counts as it does on one device.
        average_assigned: Average gradients that were assigned to `.grad`.
        audit: Report, after the first steps, what keeps the numbers from being one device's.
        silence: The names of findings to accept. They then neither stop the run nor give a notice.
        check_drift: Compare replicated weights and learning rates now and then, and stop if they differ.
        raise_on_drift: With False, such a difference is only a warning.
        exact_training: Train on each sample once an epoch, instead of padding the last batch.
        sync_batchnorm: Take BatchNorm's statistics from the whole batch, and not from each rank's part.
        vanished_after: The seconds for which a host may be silent on the network before the job is ended.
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
    weigh_losses: bool = True
    average_assigned: bool = True
    audit: bool = True
    silence: list[str] | tuple[str, ...] | set[str] | str = ()
    check_drift: bool = True
    raise_on_drift: bool = True
    exact_training: bool = True
    sync_batchnorm: bool = True
    vanished_after: float = 20.0

    def __post_init__(self) -> None:
        for switch in _switches():
            if getattr(self, switch) not in (True, False):
                raise ValueError(f"{switch} must be True or False, without quotes, not {getattr(self, switch)!r}.")
        names = self.silence.replace(",", " ").split() if isinstance(self.silence, str) else self.silence
        if not isinstance(names, Iterable):
            raise ValueError(f"silence must be a list of findings, such as [] or ['buffers'], not {names!r}.")
        object.__setattr__(self, "silence", tuple(names))
        unknown = [name for name in self.silence if name not in FINDINGS]
        if unknown:
            raise ValueError(f"silence has {unknown[0]!r}, which is no finding. Choose from {', '.join(FINDINGS)}.")
        for name in ("warn_after", "vanished_after"):
            seconds = getattr(self, name)
            if isinstance(seconds, bool) or not (isinstance(seconds, int | float) and seconds > 0):
                raise ValueError(f"{name} must be a positive number of seconds, not {seconds!r}.")
        if self.exact_evaluation and not (self.match_calls and self.match_logs):
            raise ValueError(
                "Exact evaluation gives ranks unequal numbers of batches, which needs match_calls and match_logs. "
                "Pass exact_evaluation=False as well."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle in a checkpoint of format 1 or 2 lacks the later switches. They follow those that it has."""
        if "exact_training" not in state:
            is_on = state["match_calls"]
            later = {
                "raise_on_drift": state.get("check_drift", is_on),
                "exact_training": is_on,
                "sync_batchnorm": is_on,
            }
            state = state | later
        vars(self).update(state)

    @classmethod
    def off(cls) -> "Safeguards":
        """Switch every safeguard off."""
        switches: dict[str, Any] = dict.fromkeys(_switches(), False)
        return cls(**switches)


def _switches() -> list[str]:
    return [field.name for field in fields(Safeguards) if field.default is True]
