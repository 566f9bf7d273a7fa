"""The whole flow in about a minute: encode some pictures, train two small denoisers on them, and show the result."""

from latentcache.demo.tour import run_demo

__all__ = ["run_demo"]
