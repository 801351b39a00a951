"""The pure fold over a cluster's log."""

import gc


def tune_collector() -> None:
    """The tables hold millions of long-lived objects, which the default thresholds would scan again and again."""
    gc.set_threshold(20_000, 20, 100)
