"""Executors map tasks onto workers, and do nothing else."""

from latentcache.executors.choice import Executors, Placement, launch

__all__ = ["Executors", "Placement", "launch"]
