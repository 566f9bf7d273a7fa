"""The speed of embedding captions of about 50 tokens, in CPU time.

    OMP_NUM_THREADS=1 PYTHONPATH=. python tools/benchmarks/text_embedding.py [t5-small | FAMILY]... [--seconds X]

t5-small: a whole `add-text`, which writes its files, against a loop that sorts all captions and writes nothing. Both
load the pretrained model. A family: what `latentcache bench --text` measures, against the pipeline's `encode_prompt`.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from PIL import Image
from transformers import AutoTokenizer, T5EncoderModel, logging

import latentcache as lc
from latentcache.bench.text import describe, run_text_bench
from latentcache.bench.text_models import varied_captions

T5 = "google-t5/t5-small"
CAPTIONS_A_SECOND = 40


@torch.inference_mode()
def plain_loop(captions: list[str], batch_size: int) -> float:
    started = time.process_time()
    tokenizer, model = AutoTokenizer.from_pretrained(T5), T5EncoderModel.from_pretrained(T5)
    ids = sorted(tokenizer(captions, truncation=True).input_ids, key=len)
    for first in range(0, len(ids), batch_size):
        model(**tokenizer.pad({"input_ids": ids[first : first + batch_size]}, return_tensors="pt"))
    return time.process_time() - started


def add_text(cache: Path) -> float:
    copy = shutil.copytree(cache, cache.with_name("copy"))
    started = time.process_time()
    lc.add_text(copy, "t5", T5, device="cpu", executor="inline", progress=False)
    seconds = time.process_time() - started
    shutil.rmtree(copy)
    return seconds


def measure_add_text(count: int, repeats: int) -> None:
    captions = varied_captions(count)
    with tempfile.TemporaryDirectory() as name:
        source, cache = Path(name, "source"), Path(name, "cache")
        source.mkdir()
        for number, caption in enumerate(captions):
            Image.new("RGB", (64, 64), (number % 256, number // 256, 0)).save(source / f"{number}.png")
            (source / f"{number}.txt").write_text(caption)
        lc.encode(source, cache, model="builtin", resolution=64, device="cpu", progress=False)
        plain_loop(captions[:8], 8)  # for the imports
        rounds = [(add_text(cache), plain_loop(captions, 8), plain_loop(captions, 16)) for _ in range(repeats)]
    ours, *others = map(median, zip(*rounds, strict=True))
    print(f"add-text, {count} captions: {count / ours:.1f} a second, {min(others) / ours:.2f}x the sorted loop")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["t5-small", "sana", "hunyuan-video", "qwen-image", "flux2"])
    parser.add_argument("--seconds", type=float, default=15, help="about how long each run of the peer takes")
    parser.add_argument("--narrowing", type=int, default=16, help="how many times narrower a family's encoders are")
    parser.add_argument("--rounds", type=int, default=3, help="for t5-small")
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    for model in arguments.models:
        if model == "t5-small":
            measure_add_text(int(arguments.seconds * CAPTIONS_A_SECOND), arguments.rounds)
        else:
            print(
                describe(run_text_bench(model, "cpu", arguments.seconds, arguments.narrowing, time.process_time)),
                flush=True,
            )


if __name__ == "__main__":
    main()
