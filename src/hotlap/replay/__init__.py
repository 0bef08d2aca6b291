"""Replay, in host arrays: storage, n-step windows and priorities, each usable alone."""
