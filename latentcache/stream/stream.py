"""The loader that a training loop holds, and its iterator."""

import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any, Literal, NamedTuple, NoReturn, Self

import torch
from torch.utils.data import get_worker_info

from latentcache.cache import Cache
from latentcache.cache.ranges import Buffers
from latentcache.checks import boolean, check_choice, whole_number
from latentcache.errors import UsageError
from latentcache.storage import Location
from latentcache.storage.base import Traffic
from latentcache.stream.batches.prefetch import Embed, prefetch
from latentcache.stream.batches.schema import BatchSchema
from latentcache.stream.changes import Changes, Rest, require_same_latents
from latentcache.stream.checks import (
    BatchChecker,
    check_filter,
    check_labels,
    check_schedule,
    warn_of_old_snapshots,
    warn_of_rate_limits,
)
from latentcache.stream.distributed import LoopProgress, Peers
from latentcache.stream.filter import select, write_selection
from latentcache.stream.options import (
    Batch,
    BatchOptions,
    Caches,
    PrefetchOptions,
    ScheduleOptions,
    SelectionOptions,
    any_unpinned,
    caption_shares,
    find_device,
    names,
    open_caches,
)
from latentcache.stream.order import schedule_kind
from latentcache.stream.order.mix import Mix
from latentcache.stream.order.schedule import Position, Schedule
from latentcache.stream.state import (
    Pin,
    Stage,
    State,
    caches_for,
    mix_as_begun,
    normalisation_id,
    pinned_caches,
    saved_options,
)

_NOT_A_DATASET = (
    "LatentStream is the loader itself: it already batches, shards by rank and reads ahead, and a DataLoader "
    "would lose or repeat samples. Loop over it directly: for batch in stream."
)

_OVERTAKEN = (
    "Another loop has taken batches from this stream since this loop's last one, so samples would be lost or "
    "repeated. Do not nest loops over one stream or share it between threads: make a stream for each."
)
_FORKED = (
    "This loop over a stream began before the process forked, and its reading threads stayed in the parent. "
    "Begin a new loop in the child."
)


class _Prepared(NamedTuple):
    """The samples and tensors that follow from one snapshot of each cache."""

    mix: Mix
    schema: BatchSchema
    pins: list[Pin]
    rest: Rest | None = None  # if the data changed in this epoch. The mix then lists only what was left
    whole: "_Prepared | None" = None

    def with_rest(self, rest: Rest) -> "_Prepared":
        return self._replace(mix=rest.of(self.mix), rest=rest, whole=self)

    def for_whole_epoch(self) -> "_Prepared":
        return self.whole or self


class _Loops:
    """What the loops over one stream share. It has one position, so only one loop at a time may move it."""

    def __init__(self) -> None:
        self.open: weakref.WeakSet[_Loop] = weakref.WeakSet()
        # By process, since a fork copies a lock that is held, but not its holder.
        self.locks: defaultdict[int, threading.RLock] = defaultdict(threading.RLock)
        self.last_mover: object = None  # marks the loop that moved the stream last; None if the user did

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Loops, ()  # a copy of the stream has no loops

    def close(self) -> None:
        for loop in list(self.open):
            loop.close()


class LatentStream:
    """Batches of one shape from a cache, ready for the denoiser. It is the loader: do not wrap it in a DataLoader.

    All ranks take the same number of steps, and an epoch holds each sample once (or its subset's repeats). A finished
    loop moves on to the next epoch; one that was left early carries on where it stopped.

    Args:
        cache: A path, a URL or an open cache; or a list or a dict of them, all of one recipe.
        batch_size: Samples for each rank; 1 by default. With `token_budget`, the most that a batch may hold.
        seed: Decides the order and every random choice. The same on all ranks.
        shuffle: False gives the samples in stored order, bucket by bucket.
        order: "key" makes the order depend on the samples' keys alone, and not on where they are stored.
        leftovers: For a bucket's last batch: "short" (the default for one process), "pad" with repeats of weight 0
            (the default for several), or "drop".
        rank, world_size, group: The data-parallel rank and size, if it is not the one in the whole job.
        device, dtype: Where tensors arrive, and the dtype of latents, masks and text embeddings.
        posterior: "mean", or "sample" for a cache encoded with logvar.
        transform: A function of a batch, run ahead of use in a thread. The loop gets what it returns.
        model: The family for `batch["model"]`, when the caches were encoded for several that share a VAE.
        where: An SQL condition on the samples' fields, such as "aesthetic > 5". Only those that meet it are read.
        selection: A file that `save_selection` wrote, in place of `where`.
        subsets: The subsets to read, by name; all by default.
        repeats: Times an epoch for each sample of the named subsets, in place of the cache's own. May be fractions.
        weights: Each subset's share of an epoch.
        validation: Read the held-out samples instead, the same batches on every pass.
        endless: Go from epoch to epoch in one loop. The stream then has no length.
        run_length: Steps in a row that share a bucket.
        largest_first: Begin each epoch with its largest batch, so that running out of memory shows at once.
        token_budget, patch_size: Fit each bucket's batch to this many tokens a rank; a token is a square of
            `patch_size` latent pixels.
        same_bucket: False gives each rank a bucket of its own at each step, which spares most of the padding.
        pack: Fill `token_budget` with samples of any shapes, as one sequence in `batch["tokens"]`.
        captions: The field that captions come from, or several with their shares. Cached embeddings follow the choice.
        caption_dropout: The share of captions that become empty.
        pick_line: Use one line of each caption in each epoch. A list of captions gives one entry anyway.
        shuffle_tags, keep_tags: Shuffle a caption's comma-separated tags, after the first `keep_tags`.
        text_embeddings: Whether batches hold the cached text embeddings. By default they do if the cache has them.
        text: The column of text embeddings to read, if the cache has several.
        text_encoder, max_tokens: Embed the captions ahead of the loop instead, with a loaded pipeline's encoders or
            those of a folder, a repository or files. `max_tokens` is as for `encode`.
        features: Columns of cached features to put in `batch["features"]`.
        metadata: Fields to put in `batch["metadata"]`.
        snapshot: A snapshot's number or tag; the newest by default.
        new_snapshot: When a loaded state is from another snapshot: "error", "now" to finish its epoch with the
            samples not yet seen, or "next_epoch" to finish it on that one and then move.
        new_mix: When a loaded state is from the middle of an epoch with other subsets, repeats, weights or filter:
            "error", "restart" to begin the next epoch at once, or "continue" to go on with the samples not yet seen.
        max_damaged: Damaged samples that each rank logs and gives weight 0, before the next one raises.
        threads: Reads in flight: 1 on a disk and 16 on a remote store by default.
        read_ahead_mb: Roughly the memory that samples waiting to be used may take.
    """

    def __init__(
        self,
        cache: Caches,
        batch_size: int | None = None,
        *,
        seed: int = 0,
        shuffle: bool = True,
        order: Literal["stored", "key"] = "stored",
        leftovers: Literal["short", "pad", "drop"] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: "torch.distributed.ProcessGroup | None" = None,
        device: str | int | torch.device | None = None,
        dtype: torch.dtype = torch.float32,
        posterior: Literal["mean", "sample"] = "mean",
        transform: Callable[[Batch], object] | None = None,
        model: str | None = None,
        where: str | None = None,
        selection: Location | None = None,
        subsets: str | Sequence[str] | None = None,
        repeats: Mapping[str, float] | None = None,
        weights: Mapping[str, float] | None = None,
        validation: bool = False,
        endless: bool = False,
        run_length: int = 1,
        largest_first: bool = False,
        token_budget: int | None = None,
        patch_size: int = 2,
        same_bucket: bool = True,
        pack: bool = False,
        captions: str | Mapping[str, float] = "caption",
        caption_dropout: float = 0.0,
        pick_line: bool = False,
        shuffle_tags: bool = False,
        keep_tags: int = 0,
        text_embeddings: bool | None = None,
        text: str | None = None,
        text_encoder: object = None,
        max_tokens: int | None = None,
        features: str | Sequence[str] = (),
        metadata: str | Sequence[str] = (),
        snapshot: int | str | None = None,
        new_snapshot: Literal["error", "now", "next_epoch"] = "error",
        new_mix: Literal["error", "restart", "continue"] = "error",
        max_damaged: int = 0,
        threads: int | None = None,
        read_ahead_mb: int = 128,
    ) -> None:
        self._selection = SelectionOptions(
            subsets=None if subsets is None else names("subsets", subsets),
            repeats=repeats,
            weights=weights,
            validation=boolean("validation", validation),
            where=where,
            selection=selection,
            order=order,
        )
        self._schedule_options = ScheduleOptions(
            batch_size=batch_size,
            token_budget=token_budget,
            patch_size=patch_size,
            seed=seed,
            shuffle=boolean("shuffle", shuffle),
            leftovers=leftovers,
            run_length=run_length,
            largest_first=boolean("largest_first", largest_first),
            same_bucket=boolean("same_bucket", same_bucket),
            pack=boolean("pack", pack),
        )
        self._batch_options = BatchOptions(
            model=model,
            posterior=posterior,
            metadata=names("metadata", metadata),
            text_embeddings=None if text_embeddings is None else boolean("text_embeddings", text_embeddings),
            text=text,
            text_encoder=text_encoder,
            max_tokens=max_tokens,
            features=tuple(dict.fromkeys(names("features", features))),
            captions=caption_shares(captions),
            caption_dropout=caption_dropout,
            pick_line=boolean("pick_line", pick_line),
            shuffle_tags=boolean("shuffle_tags", shuffle_tags),
            keep_tags=keep_tags,
            pack_patch=self._schedule_options.patch_size if pack else None,
            device=find_device(device),
            dtype=dtype,
            transform=transform,
        )
        self._prefetch_options = PrefetchOptions(threads=threads, read_ahead_mb=read_ahead_mb)
        check_choice("new_snapshot", new_snapshot, ("error", "now", "next_epoch"))
        check_choice("new_mix", new_mix, ("error", "restart", "continue"))
        self._new_snapshot, self._new_mix, self._endless = new_snapshot, new_mix, boolean("endless", endless)
        self._replays = self._selection.validation and not self._endless  # every loop gives the same batches
        self._checker = BatchChecker(whole_number("max_damaged", max_damaged, least=0), self._batch_options.metadata)

        self._caches = open_caches(cache, snapshot)
        warn_of_rate_limits(self._caches.values())
        self._peers = Peers(rank, world_size, group, pinned=snapshot is not None or not any_unpinned(cache))
        if new_snapshot == "now" and not self._peers.pinned and self._peers.store():  # a writer may be at work
            self._caches = self._reopen(None, Position(0))
        # These two differ while a loaded epoch is being finished.
        self._opened = self._data = self._prepare(self._mix_of(self._caches))
        check_filter(self._opened.mix, self._selection)
        self._embed: Embed | None = None
        if text_encoder is not None:
            from latentcache.stream.batches.live_text import LiveText

            self._embed = LiveText(self._opened.mix.caches, self._opened.schema.model, self._batch_options).embed
        self._position = Position(0)
        self._just_finished = False  # the loop holds the last batch of the epoch before the position's
        self._loaded = False  # the position is a loaded state's, and no loop has begun since
        self._skip_pass = False  # the next loop is over an epoch of which nothing is left
        self._loops = _Loops()
        self._passes = self._jumps = 0  # loops begun, and moves made by the user
        self._buffers = Buffers()
        self._traffic, self._samples, self._wait_seconds = Traffic(), 0, 0.0
        self._schedule: Schedule | None = None
        self._current_schedule()

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._position.epoch

    @property
    def step(self) -> int:
        """The batches of that epoch that have been handed out."""
        return self._position.step

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Every shape that `batch["latents"]` takes, the largest first."""
        schedule = self._current_schedule()
        sizes = self._schedule_of(self._data.for_whole_epoch()).step_sizes(Position(0))
        if self.step:  # an epoch that began with another global batch ends with other short batches
            sizes += [size for size in schedule.step_sizes(self._position) if size not in sizes]
        shapes = [(size, *self._data.schema.shape(schedule.mix.buckets[bucket])) for bucket, size in sizes]
        return list(dict.fromkeys(shapes))  # buckets may differ only in their references

    def __len__(self) -> int:
        """Return the number of steps in the current epoch, including those already taken."""
        if self._endless:
            raise TypeError("An endless stream has no length.")
        return self._current_schedule().length(self._position)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        if get_worker_info() is not None:
            raise UsageError(_NOT_A_DATASET)
        return _Loop(self._loops, self._loop())

    def __getitem__(self, index: object) -> NoReturn:
        raise UsageError(_NOT_A_DATASET)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Straight after `load_state_dict`, naming the saved epoch changes nothing."""
        epoch = whole_number("epoch", epoch, least=0)
        # A script that saved during an epoch's last step resumes that epoch, of which nothing is left.
        self._skip_pass = self._loaded and self._just_finished and epoch == self.epoch - 1
        if self._skip_pass or (self._loaded and epoch == self.epoch):
            return
        self._data = self._data.for_whole_epoch() if epoch == self.epoch else self._opened
        self._just_finished = self._loaded = False
        self._jump(Position(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch handed out, as plain JSON. It is the same on all ranks."""
        return State(
            position=self._position,
            just_finished=self._just_finished,
            seed=self._schedule_options.seed,
            shuffle=self._schedule_options.shuffle,
            pins=self._data.pins,
            selection=self._data.mix.fingerprint,
            matches=self._data.mix.matches_fingerprint,
            options=saved_options(self._data.mix),
            earlier=self._data.rest.earlier if self._data.rest else (),
            normalisation=normalisation_id(self._data.mix),
        ).to_json(packed=self._schedule_options.pack)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position, with any number of ranks and any batch size. Nothing before it is read."""
        saved = State.from_json(state)
        for name in ("seed", "shuffle"):
            theirs, ours = getattr(saved, name), getattr(self._schedule_options, name)
            if theirs != ours:
                raise UsageError(f"This state was saved with {name}={theirs}, not {ours}. Pass {name}={theirs}.")
        saved.check_normalisation(self._opened.mix)
        data, position = self._resume(saved)
        if self._peers.share.rank == 0 and (self._new_snapshot != "now" or self._peers.pinned):
            warn_of_old_snapshots(self._opened.mix, data.mix)
        has_nothing_left = position.epoch > saved.position.epoch and self._new_mix != "restart"
        self._data, self._just_finished = data, saved.just_finished or has_nothing_left
        self._loaded, self._skip_pass = True, False
        self._jump(position)

    def refresh(self, snapshot: int | str | None = None) -> bool:
        """Move to the newest snapshot, or to this one, and go on with the samples that this epoch has not yet seen.

        Every rank calls it at the same step, in a loop or between two. Return whether there was anything to move to.
        """
        self._current_schedule()
        caches, position = self._reopen(snapshot, self._position), self._position
        old, rest = self._data.for_whole_epoch().mix, self._data.rest
        self._peers.pinned = snapshot is not None
        self._peers.warn_if_unchecked(next(iter(caches.values())))
        if caches == self._caches and old is self._opened.mix:
            return False
        for label, cache in caches.items():
            require_same_latents(self._caches[label], cache)
        data = opened = self._opened if caches == self._caches else self._prepare(self._mix_of(caches))
        check_filter(opened.mix, self._selection)
        check_schedule(self._schedule_of(opened))
        if position.step and not Stage.of(old, position).is_of(opened.mix):
            rest = self._changes(position).move(old, rest, position, opened.mix)
            data = opened.with_rest(rest)
            position = self._schedule_of(data).after_change(position, rest.bucket_numbers)
        elif rest:
            data = opened.with_rest(rest)
        self._caches, self._opened, self._data = caches, opened, data
        self._jump(Position(*position))  # a new object, by which a loop knows to drop what it has read ahead
        return True

    def stats(self) -> dict[str, float]:
        """Return this rank's totals since the stream was made: samples, bytes, requests, retries and wait_seconds."""
        return {"samples": self._samples, **asdict(self._traffic), "wait_seconds": self._wait_seconds}

    def save_selection(self, location: Location) -> None:
        """Store which samples `where` keeps in a file, so that `selection=` has them without reading a field."""
        mix = self._opened.mix
        if not mix.matches:
            raise UsageError("This stream has no filter, so there is no selection to save. Pass where=.")
        write_selection(location, mix.caches, mix.matches.bits())

    def close(self) -> None:
        """End the threads of unfinished loops, as `break` does unless the iterator is still held, and free buffers."""
        self._loops.close()
        self._buffers = Buffers()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_buffers": Buffers()}

    def _jump(self, position: Position) -> None:
        if position != self._position:
            self._jumps += 1
            self._peers.withdraw()
        self._position, self._loops.last_mover = position, None

    def _loop(self) -> Generator[object, None, None]:
        finished = self._skip_pass
        self._skip_pass = self._loaded = False
        if self._replays:
            self._data, self._position = self._data.for_whole_epoch(), Position(self.epoch)
        self._current_schedule()
        self._peers.warn_if_unchecked(self._data.mix.caches[0])
        watch = self._peers.watch(LoopProgress(self.epoch, self.step, taken=0, loops=self._passes, jumps=self._jumps))
        self._passes += 1
        try:
            while self._endless or not finished:
                finished = yield from self._rest_of_epoch(watch)
        finally:
            self._checker.report_missing_columns()
        self._just_finished = False

    def _rest_of_epoch(self, watch: Generator[None, None, None]) -> Generator[object, None, bool]:
        """Yield the epoch's remaining batches. Return False if the stream was sent elsewhere meanwhile."""
        schedule, position, asked_at = self._current_schedule(), self._position, time.perf_counter()
        rank, schema = self._peers.share.rank, self._data.schema
        options = self._batch_options, self._prefetch_options
        batches = prefetch(schedule, position, rank, schema, *options, self._buffers, self._traffic, self._embed)
        with closing(batches):
            for ready in batches:
                self._checker.inspect(ready, schedule.mix)
                self._samples += sum(segment.real for segment in ready.step.segments)
                self._wait_seconds += time.perf_counter() - asked_at
                next(watch, None)
                # Before the yield: a framework that knows the length never comes back after the last batch.
                self._position = position = ready.step.after
                self._just_finished = self._loaded = False
                if ready.step.last:
                    batches.close()
                    self._finish_epoch()
                yield ready.batch
                asked_at = time.perf_counter()
                if ready.step.last:
                    return True
                if self._position is not position:
                    watch.close()
                    return False
        self._finish_epoch()  # nothing was left after a change, or less than a batch, which is dropped
        return True

    def _finish_epoch(self) -> None:
        self._position = Position(self.epoch if self._replays else self.epoch + 1)
        self._just_finished = not self._replays
        self._data = self._opened

    def _mix_of(self, caches: Mapping[str, Cache], with_held_out: bool = False) -> Mix:
        check_labels([*caches.values()], self._batch_options.metadata, self._selection.where)
        return select(caches, self._selection, self._peers, with_held_out)

    def _reopen(self, snapshot: int | str | None, position: Position) -> dict[str, Cache]:
        """Return the caches at their newest snapshots, or at this one. Those that are there already stay open."""
        name = repr((self._schedule_options, self._selection.validation))
        numbers = self._peers.find_snapshots([*self._caches.values()], snapshot, name, position[:2])
        return {
            label: cache if cache.snapshot.number == number else Cache(cache.storage, number)
            for (label, cache), number in zip(self._caches.items(), numbers, strict=True)
        }

    def _prepare(self, mix: Mix) -> _Prepared:
        return _Prepared(mix, BatchSchema(mix, self._batch_options), [*map(Pin.of, mix.caches)])

    def _current_schedule(self) -> Schedule:
        """Return the schedule for the job as it is now: a framework may start its ranks after the stream is made."""
        schedule, world_size = self._schedule, self._peers.refresh().world_size
        if schedule is None or schedule.mix is not self._data.mix or schedule.world_size != world_size:
            schedule = self._schedule = self._schedule_of(self._data)
            if not self._data.rest:  # which may well be mostly padding
                check_schedule(schedule)
        if self._peers.due:
            mix = self._opened.mix
            pinned = [f"{cache.snapshot.number} ({cache.snapshot.checksum[:8]})" for cache in mix.caches]
            kept = f"{mix.counts.sum():,} samples ({mix.matches_fingerprint})" if mix.matches_fingerprint else "all"
            facts = {
                "snapshot": ", ".join(pinned),
                "a filter that keeps": kept,
                "the choice of subsets": mix.fingerprint,
            }
            self._peers.compare(mix.caches[0], {**facts, **asdict(self._schedule_options)})
        return schedule

    def _schedule_of(self, data: _Prepared) -> Schedule:
        options, world_size = self._schedule_options, self._peers.share.world_size
        return schedule_kind(options)(data.mix, options, world_size, data.schema.factor, data.schema.frame_factor)

    def _changes(self, position: Position) -> Changes:
        return Changes(self._schedule_options, position.epoch, self._peers)

    def _in_new_data(self, saved: State, restart: bool) -> tuple[_Prepared, Position]:
        """Return the open samples that a state has not seen, and its position at their start."""
        if not restart:
            rest = self._changes(saved.position).replay([*saved.earlier, saved.stage], self._opened.mix)
            data = self._opened.with_rest(rest)
            if data.mix.totals.any():
                return data, self._schedule_of(data).after_change(saved.position, rest.bucket_numbers)
        return self._opened, Position(saved.position.epoch + 1)

    def _resume(self, saved: State) -> tuple[_Prepared, Position]:
        """Return the samples with which a state goes on, and its position among them."""
        opened, restart = self._opened.mix, self._new_mix == "restart"
        if self._new_snapshot == "now" and saved.position.step and not saved.stage.is_of(opened):
            return self._in_new_data(saved, restart and saved.options != saved_options(opened))
        caches = caches_for(saved, self._caches, may_move=self._new_snapshot != "error")
        if not saved.position.step:
            saved.check(opened)
            return self._opened, saved.position
        if caches and list(caches) != opened.labels and self._new_snapshot == "error":
            if self._new_mix == "error":
                raise saved.refuse_caches(len(opened.caches))
            return self._in_new_data(saved, restart)
        try:
            mix = self._saved_mix(saved, caches) if caches else None
        except UsageError as error:  # the options name a subset or a field that the state's snapshot lacks
            if self._new_mix == "error":
                raise saved.refuse_mix(error) from None
            return self._in_new_data(saved, restart)
        if mix is None:
            return self._opened, Position(saved.position.epoch + 1)
        if self._new_mix != "error" and saved.has_other_mix(mix):
            return self._in_new_data(saved, restart)
        saved.check(mix)
        try:
            data = self._opened if mix is opened else self._prepare(mix)
        except UsageError as error:
            raise saved.refuse_batches(error) from None
        if saved.earlier:
            data = data.with_rest(self._changes(saved.position).replay(saved.earlier, mix))
            saved.stage.check_cursors(data.mix)
        return data, self._schedule_of(data).adopt(saved.position)

    def _saved_mix(self, saved: State, caches: dict[str, Cache]) -> Mix | None:
        """Return what the options select in the snapshots of a state's epoch, or None if one is gone."""
        mix = self._opened.mix if [*caches.values()] == self._opened.mix.caches else self._mix_of(caches)
        mix = mix_as_begun(saved, mix, lambda: self._mix_of(caches, with_held_out=True))
        if not (self._new_snapshot != "error" and self._selection.where and saved.has_other_matches(mix)):
            return mix
        older = pinned_caches(saved, caches)  # the shards are the same, but the filter's fields may have changed
        if older is None:
            return None
        return mix if older == caches else self._mix_of(older)


class _Loop:
    """The iterator of a stream. A new one takes over, and those before it must then not go on."""

    def __init__(self, loops: _Loops, batches: Generator[object, None, None]) -> None:
        self._loops, self._batches = loops, batches
        self._mark = object()  # the stream must not hold the loop itself, or `break` would not end its threads
        self._process: int | None = None  # in which it is under way
        loops.open.add(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> object:
        loops, process = self._loops, os.getpid()
        if self._process not in (None, process):
            raise UsageError(_FORKED)
        with loops.locks[process]:
            if self not in loops.open:
                raise StopIteration
            try:
                if self._process and loops.last_mover not in (None, self._mark):
                    raise UsageError(_OVERTAKEN)
                self._process, loops.last_mover = process, self._mark
                return next(self._batches)
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        with self._loops.locks[os.getpid()]:
            self._loops.open.discard(self)
            self._batches.close()
