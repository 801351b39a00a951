"""Timing, and one line for each figure."""

import time

missed = []


def best_of(runs, work, clock=time.perf_counter):
    timings = []
    for _ in range(runs):
        started = clock()
        result = work()
        timings.append(clock() - started)
    return min(timings), result


def figure(name, value, met=None):
    print(f"{'' if met is None else 'met' if met else 'MISSED':<7}{name}: {value}", flush=True)
    if met is False:
        missed.append(name)
