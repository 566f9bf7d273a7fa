"""What a cache remembers of the merge that made it, and the refusals that rest on that."""

from collections.abc import Sequence

from latentcache.cache import Cache, Snapshot
from latentcache.cache.stored_options import MergeRecord
from latentcache.checks import Consent
from latentcache.declarations import REMEMBERED
from latentcache.errors import LatentCacheError
from latentcache.ops.merging.inputs import Input
from latentcache.options import same_json

# Inputs may differ in these, and one `encode` of all their sources still gives the same samples.
_HARMLESS = ("model", "checkpoint", "vae", "logvar", "text_embeddings", "text_encoder", "max_tokens", "shard_megabytes")


def describe_merge(inputs: Sequence[Input], number: int, where: str | None, without: Sequence[str]) -> MergeRecord:
    """Return the record of a merge that will publish snapshot `number`."""
    earlier = [record for each in inputs if (record := each.snapshot.options.merged)]
    first, *others = (each.snapshot.options for each in inputs)
    unlike = {
        REMEMBERED[name].flag if name in REMEMBERED else "their fitted buckets"
        for name in (*REMEMBERED, "bucket_lists")
        if name not in _HARMLESS and not all(same_json(first.get(name), other.get(name)) for other in others)
    }
    return {
        "snapshot": number,
        "caches": [
            {"label": each.label, "lineage": each.snapshot.lineage, "checksum": each.snapshot.checksum}
            for each in inputs
        ],
        "where": where,
        "without": sorted(without),
        "filtered": where is not None or any(record["filtered"] for record in earlier),
        "unlike": sorted(unlike.union(*(record["unlike"] for record in earlier))),
    }


def is_same_merge(previous: Snapshot, record: MergeRecord) -> bool:
    return previous.options.merged == {**record, "snapshot": previous.number}


def guard_destination(previous: Cache, inputs: Sequence[Input], consent: Consent) -> None:
    """A merge replaces the destination's samples, and a forgotten argument makes the last input the destination."""
    root, record = previous.storage.root, previous.snapshot.options.merged
    if not record:
        raise LatentCacheError(
            f"{root} holds a cache that no merge made. The destination comes last: give a new folder, "
            "and name this cache before it to include its samples."
        )
    given = [each.snapshot.lineage for each in inputs]
    if any(cache["lineage"] not in given for cache in record["caches"]):
        labels = ", ".join(cache["label"] or "one" for cache in record["caches"])
        consent.require("replace", f"{root} was merged from other caches ({labels}), whose samples would be replaced.")
    if record["snapshot"] != previous.snapshot.number:
        consent.require(
            "changes",
            f"{root} has been changed or repaired since it was merged, and its fields and columns would be replaced.",
        )


def what_encode_undoes(snapshot: Snapshot) -> str | None:
    """Why an `encode` of a merged cache's sources would not give its samples again."""
    record, causes = snapshot.options.merged, []
    if record is None:
        return None
    if record["filtered"]:
        causes.append("bring back the samples that its --where left out")
    if unlike := ", ".join(record["unlike"]):
        causes.append(f"give all sources one set of options, though their caches differed in {unlike}")
    if not causes:
        return None
    return f"A merge made this cache, and encode would {', and '.join(causes)}. Update its inputs and merge again."
