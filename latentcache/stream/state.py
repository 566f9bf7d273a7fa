"""A stream's place as plain JSON. Its keys never vary, because distributed checkpoints load only those they know."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from latentcache.errors import UsageError
from latentcache.stream.order.mix import Mix
from latentcache.stream.order.schedule import Position

VERSION = 1
_MAX_LANES = 1 << 31


class State(NamedTuple):
    position: Position
    just_finished: bool  # saved during the last step of the epoch before `position`
    seed: int
    shuffle: bool
    snapshots: list[int]
    checksums: list[str]  # of each snapshot's shards
    lineages: list[str]
    selection: str

    def to_json(self) -> dict[str, Any]:
        fields = self.position._asdict() | self._asdict()
        del fields["position"]
        plain = {name: list(value) if isinstance(value, tuple | list) else value for name, value in fields.items()}
        return {"version": VERSION, **plain}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "State":
        try:
            if value["version"] != VERSION:
                raise UsageError(f"This state has version {value['version']!r}, not {VERSION}. Upgrade latentcache.")
            epoch, step, bucket, run_left, seed = _counts(
                value[n] for n in ("epoch", "step", "bucket", "run_left", "seed")
            )
            position = Position(epoch, step, _counts(value["cursors"]), _counts(value["lanes"]), bucket, run_left)
            checksums, lineages = ([str(each) for each in value[name]] for name in ("checksums", "lineages"))
            pins = list(_counts(value["snapshots"])), checksums, lineages
            if not len(pins[0]) == len(checksums) == len(lineages):
                raise TypeError
            return cls(
                position, bool(value["just_finished"]), seed, bool(value["shuffle"]), *pins, str(value["selection"])
            )
        except (LookupError, TypeError):
            raise _invalid() from None

    def check(self, mix: Mix) -> None:
        """Raise unless the position is one in an epoch of these samples."""
        _, step, cursors, lanes, bucket, run_left = self.position
        if not step:
            if cursors or lanes or bucket or run_left:
                raise _invalid()
            return
        if self.selection != mix.fingerprint:
            raise UsageError(
                "This state was saved in the middle of an epoch with other subsets, repeats or weights. "
                "Pass the same ones, or call set_epoch instead of loading it."
            )
        if not (
            bucket < len(cursors) == len(lanes) == len(mix.buckets)
            and all(cursor <= total for cursor, total in zip(cursors, mix.totals.tolist(), strict=True))
            and all(0 < count < _MAX_LANES for count in lanes)
        ):
            raise _invalid()


def _counts(values: Any) -> tuple[int, ...]:
    counts = tuple(values)
    if not all(type(count) is int and count >= 0 for count in counts):
        raise TypeError
    return counts


def _invalid() -> UsageError:
    return UsageError("This is not a stream's state. Pass what its state_dict() returned, unchanged.")
