"""Environments. Every back end, space, mask and autoreset mode gives the same `Step` record."""
