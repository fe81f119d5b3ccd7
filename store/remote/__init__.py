"""Snapshots in an object store, or in a folder that stands for one."""
