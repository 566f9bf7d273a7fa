"""The device memory that a text encoder of the real size takes, on a GPU of meta tensors.

    PYTHONPATH=. python tools/benchmarks/text_memory.py [FAMILY] [--gigabytes 12]

The weights are sparse files of the real size, which take no disk. Nothing is computed, so a kernel's own workspace is
not counted. The family must store its padding, like flux2 and flux1, since no mask has values here.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch

from latentcache.bench.measures import peak_memory
from latentcache.bench.text_models import build_pipeline, varied_captions
from latentcache.models import get_family
from latentcache.models.text import TextEncoder
from tests.fake_gpu import FakeGpu

GIB = 2**30
SHARD_BYTES = 4 * GIB


def save_hollow(model: torch.nn.Module, folder: Path) -> None:
    """Save a model's configuration, and shards that have headers and nothing else."""
    model.config.save_pretrained(folder)
    shards, end = [{}], 0
    for name, tensor in model.state_dict().items():
        if end > SHARD_BYTES:
            shards.append({})
            end = 0
        shards[-1][name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [end, end := end + tensor.nbytes]}
    files = {}
    for number, shard in enumerate(shards, 1):
        path, header = folder / f"model-{number:05}-of-{len(shards):05}.safetensors", json.dumps(shard).encode()
        header += b" " * (-len(header) % 8)
        with path.open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(file.tell() + max(entry["data_offsets"][1] for entry in shard.values()))
        files |= dict.fromkeys(shard, path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", nargs="?", default="flux2")
    parser.add_argument("--gigabytes", type=float, default=12, help="of the card, in GiB")
    arguments = parser.parse_args()
    pipeline = build_pipeline(arguments.family, 1, torch.device("meta"), torch.bfloat16)
    with tempfile.TemporaryDirectory() as folder:
        for name, part in pipeline.components.items():
            if name.startswith("tokenizer"):
                part.save_pretrained(Path(folder, name))
            elif name.startswith("text_encoder"):
                save_hollow(part, Path(folder, name))
        files = sum(path.stat().st_size for path in Path(folder).rglob("*.safetensors"))
        # A GPU's attention is fused and allocates only its result, unlike that of meta tensors.
        torch.nn.functional.scaled_dot_product_attention = lambda query, *_, **__: torch.empty_like(query)
        with FakeGpu(values=False, memory=int(arguments.gigabytes * GIB)) as gpu:
            encoder = TextEncoder(get_family(arguments.family), folder, gpu.device)
            loaded = peak_memory(torch.device("cpu"))
            group = next(encoder.groups(varied_captions(1000), lambda caption: [caption]))
            encoder.encode(group)
    print(
        f"{files / GIB:.1f} GiB of weights; the process took {loaded / GIB:.1f} GiB of the host's memory to load them"
    )
    print(f"{len(group)} captions at a time, {'layer by layer' if encoder.by_layer else 'with all weights in place'}")
    print(f"Device: {gpu.peak_allocated / GIB:.1f} GiB in tensors at the peak, {gpu.peak_reserved / GIB:.1f} reserved")


if __name__ == "__main__":
    main()
