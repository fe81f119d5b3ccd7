"""Decide whether a checkpoint or a restore will fit, before the driver is asked."""
