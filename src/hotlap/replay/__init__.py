"""The replay buffer, in NumPy: storage, n-step windows and priorities, each usable alone."""
