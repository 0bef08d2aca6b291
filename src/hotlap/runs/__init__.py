"""The run folder: its configuration, its checkpoints and its logs."""
