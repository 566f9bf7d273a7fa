"""Triton's interpreter, less three costs that change no result. As a program, it is the command line on top of it."""

from dataclasses import replace

import numpy as np
from triton.runtime import interpreter

from latentcache.cli import main


def speed_up():
    builder = interpreter.interpreter_builder
    assert not builder.options.debug
    builder.options = replace(builder.options, sanitize_overflow=False)  # without `debug` its verdict is thrown away
    _multiply_halves_in_blas(builder)
    _patch_the_language_once_a_launch()


def _multiply_halves_in_blas(builder):
    """numpy's own loop also sums in float32 and rounds at the end."""
    dot = builder.create_dot

    def create_dot(a, b, total, *options):
        if total.data.dtype != np.float16:
            return dot(a, b, total, *options)
        product = np.matmul(a.data, b.data, dtype=np.float32).astype(np.float16)
        return interpreter.TensorHandle(product + total.data, total.dtype.scalar)

    builder.create_dot = create_dot


def _patch_the_language_once_a_launch():
    """Triton does it again at every call of a device function."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(*arguments, **constants):
        patched.clear()
        return launch(*arguments, **constants)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


if __name__ == "__main__":
    speed_up()
    main()
