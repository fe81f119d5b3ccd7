"""The part of the Python API that needs the extra `ray`."""

from ckptscope.cluster.job import ClusterJob

__all__ = ["ClusterJob"]
