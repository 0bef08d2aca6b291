"""What every layer shares: errors, settings, schedules, seeds and the loading of users' code."""
