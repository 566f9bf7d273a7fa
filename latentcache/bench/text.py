"""Measure the embedding of captions beside the pipeline's own `encode_prompt`."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from latentcache.bench import measures
from latentcache.bench.text_models import PIPELINES, build_pipeline, parameter_count, varied_captions
from latentcache.errors import UsageError
from latentcache.models.devices import choose_device, free_memory, is_out_of_memory
from latentcache.models.families import get_family
from latentcache.models.text import TextEncoder
from latentcache.phrases import table

_NARROWINGS = (1, 2, 4, 8, 16, 32)
_OPERATIONS = 2 * 512  # for each parameter, on a caption that is padded
_CPU_BATCH_SIZES, _GPU_BATCH_SIZES = (2, 8), (8, 32, 128)
_MOST_CAPTIONS = 50_000


def run_text_bench(
    model: str,
    device: str | None = None,
    seconds: float = 25,
    narrowing: int | None = None,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, Any]:
    """Embed the same captions both ways, from strings to tensors on the CPU. The pipeline takes about `seconds`.

    The encoders are `narrowing` times narrower than the real ones: by default, as little as suits the device.
    """
    measures.check_seconds(seconds)
    family = get_family(model)
    if family.name not in PIPELINES:
        raise UsageError(f"bench --text has no seeded encoders for {family.name}. Use one of {', '.join(PIPELINES)}.")
    target = choose_device(device)
    dtype = torch.float32 if target.type == "cpu" else torch.bfloat16
    narrowing = narrowing or _narrowing(family.name, target)
    pipeline = build_pipeline(family.name, narrowing, target, dtype)
    encoder = TextEncoder(family, pipeline, target)

    def timed(run: Callable[[], object]) -> float:
        start = clock()
        run()
        return clock() - start

    def theirs(captions: list[str], batch_size: int) -> None:
        captions = sorted(captions, key=len)
        for first in range(0, len(captions), batch_size):
            _encode_prompt(pipeline, captions[first : first + batch_size], target)

    def ours(captions: list[str]) -> None:
        for group in encoder.groups(captions, lambda caption: [caption]):
            encoder.encode(group)

    [trial] = varied_captions(1)  # which warms both up
    found = encoder.encode([trial])[0].tensors["prompt_embeds"].float()
    expected = _encode_prompt(pipeline, [trial], target)[0, : len(found)].float()
    rates = {}
    for size in _CPU_BATCH_SIZES if target.type == "cpu" else _GPU_BATCH_SIZES:
        try:
            rates[size] = size / timed(lambda: theirs([trial] * size, size))  # noqa: B023
        except RuntimeError as error:
            if not (rates and is_out_of_memory(error)):
                raise
    batch_size = max(rates, key=rates.__getitem__)
    captions = varied_captions(max(batch_size, min(int(seconds * rates[batch_size]), _MOST_CAPTIONS)))
    times = {"latentcache": timed(lambda: ours(captions)), "encode_prompt": timed(lambda: theirs(captions, batch_size))}
    return {
        "model": family.name,
        "device": str(target),
        "device_name": measures.device_name(target),
        "torch": torch.__version__,
        "precision": str(dtype).removeprefix("torch."),
        "narrowing": narrowing,
        "captions": len(captions),
        "batch_size": batch_size,
        "error": float((found - expected).norm() / expected.norm()),
        "results": [{"name": name, "captions_per_second": len(captions) / taken} for name, taken in times.items()],
    }


def describe(report: dict[str, Any]) -> str:
    ours, theirs = (result["captions_per_second"] for result in report["results"])
    width = f"1/{report['narrowing']} of the real width" if report["narrowing"] > 1 else "the real size"
    rows = [("", "captions/s"), ("latentcache", f"{ours:.2f}"), ("encode_prompt", f"{theirs:.2f}")]
    lines = [
        "{model}'s text encoders (seeded weights) on {device} ({device_name}), torch {torch}".format(**report),
        f"{report['captions']:,} captions of about 50 tokens, at {width}, in {report['precision']}",
        "",
        *table(rows, "<>"),
        "",
        f"Against encode_prompt, sorted and in batches of {report['batch_size']}: {ours / theirs:.2f}x. "
        f"The two differ by {report['error']:.2%}.",
    ]
    return "\n".join(lines)


def _narrowing(model: str, device: torch.device) -> int:
    """Return the least at which a caption takes under a second, and the weights under half of a GPU."""
    most = measures.matmul_peak(device) / _OPERATIONS
    if device.type != "cpu":
        most = min(most, free_memory(device) / 4)
    return next((times for times in _NARROWINGS if parameter_count(model, times) <= most), _NARROWINGS[-1])


@torch.no_grad()
def _encode_prompt(pipeline: Any, captions: list[str], device: torch.device) -> Tensor:
    """Embed as calling the pipeline would, without a negative prompt."""
    defaults, accepted = signature(pipeline.__call__).parameters, signature(pipeline.encode_prompt).parameters
    offered = {"prompt_2": None, "do_classifier_free_guidance": False}
    offered |= {name: defaults[name].default for name in defaults.keys() & {"complex_human_instruction"}}
    arguments = {name: value for name, value in offered.items() if name in accepted}
    logging.disable(logging.WARNING)  # which CLIP would give for every long caption
    try:
        return pipeline.encode_prompt(captions, device=device, **arguments)[0].cpu()
    finally:
        logging.disable(logging.NOTSET)
