"""The one loop that logs, evaluates, saves and stops, whatever the runner."""
