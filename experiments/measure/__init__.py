"""Workloads, link ceilings, measured cycles and sweeps."""
