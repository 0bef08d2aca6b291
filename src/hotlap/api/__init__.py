"""The functions that `hotlap` exports, and that the commands call."""
