"""How the processes of ranks share too few cores."""

import os


def spare_gloo_its_spinning():
    """Call it before the process starts threads. Under this policy, a thread that wakes does not oust another.

    gloo's network thread would oust the thread that holds its lock, and then spin on that lock for milliseconds.
    """
    if hasattr(os, "SCHED_BATCH"):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def take_own_cores(rank, ranks):
    """As a cluster's launcher would see to. Otherwise one rank's threads wake on another's core, and wait there."""
    if hasattr(os, "sched_setaffinity") and (cores := sorted(os.sched_getaffinity(0))[rank::ranks]):
        os.sched_setaffinity(0, cores)
