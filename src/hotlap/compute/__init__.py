"""Devices, compilers and compiled programs. Nothing here knows of any algorithm."""
