"""Several scenarios in one set of ranks, which saves their forks."""

import traceback


def run_scenarios(scenarios, *args):
    """A failure names its scenario, and those that it kept from running.

    They cannot run after it, because the other ranks may still be in one of its collectives.
    """
    for index, scenario in enumerate(scenarios):
        try:
            scenario(*args)
        except BaseException as error:  # pytest's own failures are no Exception
            skipped = ", ".join(later.__name__ for later in scenarios[index + 1 :]) or "none"
            cause = "".join(traceback.format_exception_only(error))
            raise AssertionError(f"{scenario.__name__}{args} failed. Not run: {skipped}.\n{cause}") from error
