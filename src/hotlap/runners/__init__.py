"""Runners own the loop, the clock and the processes."""
