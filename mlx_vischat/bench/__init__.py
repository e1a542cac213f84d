"""Timing this package beside other runtimes, on the same weights, picture and token count.

Each run_*.py reads a job as JSON and prints its figures as JSON, in a process of its own, so that
peak memory and thread pools stay apart. Those for other runtimes import nothing from this package,
since they may run in another environment.
"""
