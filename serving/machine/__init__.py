"""Carrying out the scheduler's decisions on one machine."""
