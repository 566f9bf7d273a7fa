"""What a repair has taken out of a cache's columns and fields, and how to bring it back."""

from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass

from latentcache.cache.cache import Cache
from latentcache.cache.column import CAPTION, FEATURE, Column
from latentcache.errors import DamageError
from latentcache.phrases import counted, shell_words


@dataclass(frozen=True)
class Loss:
    what: str  # such as "3 values of the column dino"
    remedy: str


def column_losses(before: Cache, after: Cache, damaged: Container[str]) -> Iterator[Loss]:
    """Yield what `after` lacks of the columns that had a damaged file in `before`, unless they were dropped since."""
    for old in before.column_tables:
        new = after.snapshot.column(old.name, old.of or CAPTION)
        if new is None or new.recipe != old.recipe or not any(each.tar in damaged for each in before.shards_of(old)):
            continue
        if (more := after.lacking(new) - before.lacking(old)) > 0:
            yield Loss(f"{counted(more, 'value')} of the column {new.label}", _remedy(new))
        if old.empty and not new.empty:
            yield Loss(f"the empty caption's embedding in the column {new.label}", _remedy(new))


def field_losses(before: Cache, after: Cache, damaged: Container[str]) -> Iterator[Loss]:
    """Do the same for added fields, which no source can restore."""
    record, remedy = before.snapshot.fields, "Run `latentcache add-table` again"
    if record is None:
        return
    with suppress(DamageError):  # of a manifest that no repair has seen yet, which `verify` reports
        now = after.fields.added
        if record.name in damaged:
            yield from (Loss(f"the field {name}", remedy) for name in record.added if name not in now)
        elif any(name in damaged for name in _holders_of_fields(before)):
            for name, old in before.fields.added.items():
                # Samples that have come or gone since are no loss.
                more = now[name].lacking - old.lacking - max(0, len(after) - len(before)) if name in now else 0
                if more > 0:
                    yield Loss(f"{counted(more, 'value')} of the field {name}", remedy)
            is_hit = any(file.name in damaged for page in before.fields.manifest.absent for file in page.files)
            if is_hit and (fewer := _absent_values(before) - _absent_values(after)) > 0:
                yield Loss(f"{counted(fewer, 'added value')} of absent samples", f"{remedy} when they are back")


def _absent_values(cache: Cache) -> int:
    pages = cache.fields.manifest.absent
    return sum(page.rows - facts.lacking for page in pages for part in page.added for facts in part.fields.values())


def _holders_of_fields(cache: Cache) -> list[str]:
    """List the files whose damage may have cost added values. A repair by 0.1 took a lost sample's values with it."""
    return [*(file.name for file in cache.files()), *(shard.tar for shard in cache.shards_of())]


def _remedy(column: Column) -> str:
    if column.kind == FEATURE:
        return "Run `latentcache encode` again"
    of = "" if column.of == CAPTION else f" --of {shell_words(str(column.of))}"
    return f"Run `latentcache add-text CACHE {column.name}{of}`"
