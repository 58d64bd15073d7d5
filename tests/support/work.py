"""Counts the work of Python code, so that a test of its growth needs no clock."""

import sys
import tracemalloc

_LINE = 100  # What a line counts for, in bytes. Copying that many takes far less time.


def work_of(action):
    """Lines run, bytes allocated, and the lengths of the strings whose methods were called."""
    total = held = 0

    def on_line(frame, event, argument):
        nonlocal total, held
        total += _LINE + max(0, tracemalloc.get_traced_memory()[1] - held)
        tracemalloc.reset_peak()
        held = tracemalloc.get_traced_memory()[0]
        return on_line

    def on_call(frame, event, function):
        nonlocal total
        if event == "c_call" and isinstance(text := getattr(function, "__self__", None), str):
            total += len(text)

    tracer, profiler = sys.gettrace(), sys.getprofile()
    tracemalloc.start()
    sys.settrace(on_line)
    sys.setprofile(on_call)
    try:
        action()
    finally:
        sys.setprofile(profiler)
        sys.settrace(tracer)
        tracemalloc.stop()
    return total
