"""Executors map tasks onto workers, and do nothing else."""

from latentcache.executors.choice import ExecutorOptions, Executors, launch

__all__ = ["ExecutorOptions", "Executors", "launch"]
