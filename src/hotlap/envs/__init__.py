"""Environments. Spaces, masks and autoreset modes end here: above there is one step record."""
