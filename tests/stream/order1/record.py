"""How caches.tar.xz and cases.json were made, with the first release (commit eb4d640) on the path.

They are what users' checkpoints depend on, so they are never made again. A new order gets a folder of its own.
"""

import hashlib
import json
import tarfile
import tempfile
from itertools import islice
from pathlib import Path

import latentcache as lc

HERE = Path(__file__).parent
CAPTIONS = {"pick_line": True, "shuffle_tags": True, "keep_tags": 1, "caption_dropout": 0.2}
# Caches, options, and the ranks and steps before saving. "resumed" is what differs afterwards.
CASES = {
    "by sample": (["dogs"], {"batch_size": 3, "seed": 1, "posterior": "sample", **CAPTIONS}, 1, 4, {}),
    "by sample, 3 ranks": (["dogs"], {"batch_size": 2, "shuffle_tags": True, "largest_first": True}, 3, 2, {}),
    "in a later epoch": (["dogs"], {"batch_size": 2, "seed": 2**40, "leftovers": "drop"}, 2, 15, {}),
    "in a run": (["dogs"], {"batch_size": 2, "run_length": 3, "leftovers": "short"}, 2, 4, {}),
    "unshuffled": (["dogs"], {"batch_size": 4, "shuffle": False}, 1, 2, {}),
    "by tokens": (["dogs"], {"token_budget": 14}, 2, 1, {}),
    "held out": (["dogs"], {"batch_size": 2, "validation": True}, 1, 1, {}),
    "mixed by weights": (["dogs", "cats"], {"batch_size": 2, "weights": {"dogs": 1, "cats": 2}, **CAPTIONS}, 2, 7, {}),
    "mixed by repeats": (["dogs", "cats"], {"batch_size": 3, "repeats": {"dogs": 0.4, "cats": 2.5}}, 1, 19, {}),
    "by block": (["large"], {"batch_size": 16, "seed": 3}, 1, 700, {}),
    "by block, 3 ranks": (["large"], {"batch_size": 16, "repeats": {"default": 0.7}}, 3, 380, {}),
    "by block, then other ranks": (["large"], {"batch_size": 12}, 2, 500, {"batch_size": 20, "world_size": 4}),
}
SHOWN = 2  # steps are written out, and all are hashed


def open_stream(root, case, rank, **changes):
    options = {"world_size": case["world_size"], **case["options"], **changes}
    return lc.LatentStream([root / name for name in case["caches"]], rank=rank, endless=True, **options)


def summarise(batches):
    """Each sample's key, variant, weight and caption."""
    steps, moments = [], []
    for batch in batches:
        columns = [batch[name].tolist() for name in ("crop_top_left", "flipped", "weights")]
        rows = zip(batch["keys"], *columns, batch["captions"], strict=True)
        steps.append(["{} {} {} {} {!r}".format(*row) for row in rows])
        moments.append(round(batch["latents"].flatten()[:8].sum().item(), 4))
    digest = hashlib.sha256(json.dumps(steps).encode()).hexdigest()
    return {"first": steps[:SHOWN], "all": digest, "latents": moments[:SHOWN]}


def what_follows(root, case):
    results = []
    for rank in range(case["resumed"].get("world_size", case["world_size"])):
        stream = open_stream(root, case, rank, **case["resumed"])
        stream.load_state_dict(case["state"])
        results.append(summarise(islice(stream, case["following_steps"])))
    return results


def encode_small(root, name, count, first):
    from tests.support import make_folder

    source = make_folder(root / f"{name} photos", count, ((96, 40), (40, 96), (50, 44)), first)
    for path in source.glob("*.txt"):
        path.write_text(f"{name}, {path.stem}, a, b, c\nA photo of {path.stem}.")
    options = {"resolution": 32, "step": 16, "flip": True, "crops": 2, "logvar": True, "validation": 0.2}
    lc.encode(source, root / name, "builtin", shard_megabytes=0.03, **options)
    return source


def write_large(root):
    """A bucket on each side of each rule that decides the blocks, with contents that compress."""
    import numpy as np
    from latentcache.store import Sample, ShardWriter, Subset, layout, snapshot, tables  # as that release had it
    from safetensors.numpy import save

    from latentcache.storage import open_storage
    from tests.synthetic import draft, publish

    storage, rows, first = open_storage(root / "large"), [], 0
    snapshot.claim(storage)
    for (width, height), count in {(8, 8): 8448, (16, 8): 2047, (8, 16): 2304, (768, 720): 2048}.items():
        tensors = save({"latent": np.zeros((4, height // 8, width // 8), np.float16)})
        size = [height, width]
        description = {"path": "", "original_size": size, "target_size": size, "crops": [[0, 0, 0]]}
        for start in range(first, first + count, 3000):
            writer = ShardWriter(storage, layout.bucket_folder(width, height), bytes(16), 0)
            for number in range(start, min(start + 3000, first + count)):
                writer.add(Sample.build(number.to_bytes(16), bytes(16), bytes(16), tensors, description, ""))
            rows.append(tables.shard_row(writer.close(), 0))
        first += count
    publish(root / "large", draft([Subset("default", "default", 1, 64)]), rows)


def record(root):
    dogs = encode_small(root, "dogs", 40, 0)
    encode_small(root, "cats", 12, 100)
    write_large(root)
    cases = {}
    for name, (caches, options, world_size, steps, resumed) in CASES.items():
        case = {"caches": caches, "options": options, "world_size": world_size, "steps": steps, "resumed": resumed}
        stream = open_stream(root, case, 0)
        case |= {"before": summarise(islice(stream, steps)), "state": stream.state_dict()}
        case["following_steps"] = 250 if caches == ["large"] else 30  # into the next epoch
        cases[name] = case | {"following": what_follows(root, case)}
    (dogs / "stray.psd").write_bytes(b"8BPS")
    assert lc.encode(dogs, root / "dogs").snapshot == 2  # with the same shards
    with (HERE / "cases.json").open("x") as file:
        file.write("{\n" + ",\n".join(f"{json.dumps(n)}: {json.dumps(case)}" for n, case in cases.items()) + "\n}\n")
    with tarfile.open(HERE / "caches.tar.xz", "x:xz") as archive:
        for name in ("dogs", "cats", "large"):
            archive.add(root / name, name, filter=lambda member: None if "/memo" in member.name else member)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder))
