"""A source's label depends on the other sources. The one in its samples' keys must not, so a cache remembers it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Naming:
    """What one source is called in a cache."""

    location: str  # or the class of a `Source`
    name: str  # its label among sources that are nothing like it
    key_label: str  # the label that it had when it joined the cache
    labels: tuple[str, ...]  # today's, then the earlier ones


# Signs that a source is one that the cache had, from the surest to the weakest.
_SIGNS: tuple[Callable[[Naming, Naming], bool], ...] = (
    lambda old, new: old.labels[0] == new.labels[0],
    lambda old, new: (old.location, old.name) == (new.location, new.name),
    lambda old, new: new.location.endswith(f"/{old.labels[0]}"),  # it has moved; its label tells it from its namesakes
    lambda old, new: old.name == new.name,
    lambda old, new: old.name == new.location,  # a `Source` whose own label was not recorded
)


def carry_over(earlier: Sequence[Naming], fresh: Sequence[Naming]) -> tuple[list[Naming], list[Naming]]:
    """This run's sources with what they were called before, and the earlier sources that are not among them."""
    vanished, matched = list(earlier), dict[int, Naming]()
    for sign in _SIGNS:
        for position, new in enumerate(fresh):
            old = next((old for old in vanished if sign(old, new)), None)
            if old and position not in matched:
                matched[position] = old
                vanished.remove(old)
    in_use, in_keys = {new.labels[0] for new in fresh}, {old.key_label for old in matched.values()}
    namings = []
    for position, new in enumerate(fresh):
        old = matched.get(position)
        if old:
            earlier_labels = (label for label in old.labels if label not in in_use)
            namings.append(replace(new, key_label=old.key_label, labels=(*new.labels, *earlier_labels)))
        else:
            label = new.key_label
            while label in in_keys:
                label += "+"
            in_keys.add(label)
            namings.append(replace(new, key_label=label))
    return namings, vanished
