"""Triton kernels on contiguous channels-last tensors, each beside the function that launches it.

Sums are float32 unless a kernel says otherwise, and offsets are 64-bit. Sizes and most channel counts are arguments
rather than compile-time constants, so layers share their compilations and a new bucket compiles nothing.
"""
