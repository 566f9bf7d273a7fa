"""The loop that the LoRA scripts share: options, prior preservation, accumulation, checkpoints."""

import argparse
import json
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from peft import LoraConfig, get_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from train_base import Base
from train_output import LORA, describe

import latentcache as lc
from latentcache.cache.sample import PAIR
from latentcache.cache.stand_ins import revealed
from latentcache.models import get_family

Batch = dict[str, Any]
CHECKPOINT = "checkpoint.safetensors"


@dataclass(frozen=True)
class Method:
    """What differs between families."""

    load: Callable[[torch.dtype], Any]  # gives the denoiser
    layers: list[str]  # that get an adapter
    corrupt: Callable[[Tensor, torch.Generator], tuple[Tensor, Tensor, Tensor]]  # gives noisy, timesteps, target
    rename: Callable[[Any, dict[str, Tensor]], dict[str, Tensor]]  # from PEFT's names to the file's
    metadata: dict[str, str] = field(default_factory=dict)


def parse_options(description: str | None, argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("cache", help="a cache made with --text-embeddings")
    add("--out", type=Path, required=True, help="the folder for the LoRA and its checkpoint")
    add("--base", help="a checkpoint file or a pipeline; left out, the cache's --checkpoint or the family's model")
    add("--allow-other-base", action="store_true", help="go on though its VAE or text encoders are not the cache's")
    add("--class-cache", help="a cache of class images, for DreamBooth's prior preservation")
    add("--prior-weight", type=float, default=1.0, help="the weight of the loss of class and regularisation images")
    add("--steps", type=positive, default=1000, help="optimiser steps in all")
    add("--batch-size", type=positive, default=1, help="on each device")
    add("--accumulate", type=positive, default=1, help="batches in each optimiser step")
    add("--learning-rate", type=float, default=1e-4, help="AdamW's, constant")
    add("--rank", type=positive, default=16, help="the LoRA's rank, and its alpha")
    add("--caption-dropout", type=float, default=0.0, help="the share of samples that get the empty caption")
    add("--shuffle-tags", action="store_true", help="show the tag orders that the cache's --shuffles has embedded")
    add("--keep-tags", type=int, help="the tags that stay in front; left out, the cache's --keep-tags")
    add("--mixed-precision", choices=["no", "bf16", "fp16"], help="left out, Accelerate's setting")
    add("--gradient-checkpointing", action="store_true", help="less memory, more time")
    add("--checkpoint-every", type=positive, default=250, help="steps")
    add("--resume", action="store_true", help="carry on from the checkpoint in --out, if there is one")
    add("--tag-frequency", action="store_true", help="put the captions' parts, with counts, in the LoRA's metadata")
    add("--seed", type=int, default=0, help="of the order, the noise and the LoRA's first weights")
    return parser.parse_args(argv)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def train(families: list[str], method: Callable[[argparse.Namespace], Method], options: argparse.Namespace) -> None:
    try:
        Run(families, method, options).finish()
    except lc.LatentCacheError as error:
        sys.exit(f"error: {error}")


class Run:
    def __init__(
        self, families: list[str], method: Callable[[argparse.Namespace], Method], options: argparse.Namespace
    ) -> None:
        self.options = options
        self.accelerator = Accelerator(mixed_precision=options.mixed_precision)
        tensors, state = read_checkpoint(options)
        self.step = state.get("step", 0)
        self.balances = state.get("balances", not state)  # a checkpoint without the key is of a run that did not
        if deepspeed := self.accelerator.state.deepspeed_plugin:
            if options.accumulate > 1 or options.class_cache or state:
                raise lc.LatentCacheError(
                    "DeepSpeed steps after every batch and keeps the optimiser's state itself, so --accumulate, "
                    "--class-cache and --resume would go wrong. Launch without it."
                )
            deepspeed.deepspeed_config["train_micro_batch_size_per_gpu"] = options.batch_size
        paths = {"instance": options.cache, "class": options.class_cache}
        self.caches = {role: reopen(path, state.get(role, {}).get("snapshot")) for role, path in paths.items() if path}
        family = family_of(list(self.caches.values()), families)
        for cache in self.caches.values():
            check_controls(cache)
        self.streams = {role: self.open_stream(cache, state.get(role)) for role, cache in self.caches.items()}
        options.base = options.base or default_base(self.caches["instance"])
        self.method = method(options)
        self.check_base(Base(options.base, family), state.get("base"))
        if self.accelerator.is_main_process:
            self.metadata = describe(options, self.caches["instance"]) | self.method.metadata
        self.denoiser = self.load_denoiser()
        self.adapter = {name: weight for name, weight in self.denoiser.named_parameters() if weight.requires_grad}
        optimiser = torch.optim.AdamW(self.adapter.values(), lr=options.learning_rate)
        if state:
            self.restore(optimiser, tensors, state)
        self.model, self.optimiser = self.accelerator.prepare(self.denoiser, optimiser)

    def check_base(self, base: Base, begun_on: str | None) -> None:
        """Stop every process if the base did not make the caches, or begin the run. The first one compares them."""
        if self.options.allow_other_base:
            return
        caches = self.caches.values() if self.accelerator.is_main_process else ()
        found = [text for cache in caches for text in base.mismatches(cache, str(self.accelerator.device))]
        if begun_on not in (None, Path(base.location).absolute().name):
            found.append(f"This run began on {begun_on}, not on {base.location}. Give that as --base.")
        (found,) = broadcast_object_list([found])
        if found:
            raise lc.LatentCacheError(" ".join([*found, "To train all the same, add --allow-other-base."]))

    def open_stream(self, cache: lc.Cache, saved: dict[str, Any] | None) -> lc.LatentStream:
        shares = balanced_shares(cache) if self.balances else None
        if shares:
            self.accelerator.print(f"Regularisation images make up half of what is read from {cache.storage.root}.")
        text, keep_tags = cache.snapshot.column("text"), self.options.keep_tags
        # Class images often have one caption without tags, and then need no orders.
        shuffles = self.options.shuffle_tags and (cache is self.caches["instance"] or bool(text and text.shuffles))
        if cache is not self.caches["instance"] or keep_tags is None:
            keep_tags = text.keep_tags if text and shuffles else 0
        stream = lc.LatentStream(
            cache,
            batch_size=self.options.batch_size,
            seed=self.options.seed,
            rank=self.accelerator.process_index,
            world_size=self.accelerator.num_processes,
            device=self.accelerator.device,
            endless=True,
            text_embeddings=True,
            caption_dropout=self.options.caption_dropout,
            shuffle_tags=shuffles,
            keep_tags=keep_tags,
            weights=shares,
            metadata=["is_reg"] if shares else (),
            transform=self.with_prior_weight if shares else None,
        )
        if saved:
            stream.load_state_dict(saved["stream"])
        return stream

    def with_prior_weight(self, batch: Batch) -> Batch:
        scales = [self.options.prior_weight if is_reg else 1.0 for is_reg in batch["metadata"]["is_reg"]]
        return batch | {"weights": batch["weights"] * batch["weights"].new_tensor(scales)}

    def load_denoiser(self) -> Any:
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.accelerator.mixed_precision, torch.float32)
        denoiser = self.method.load(dtype).requires_grad_(False).train()
        torch.manual_seed(self.options.seed)
        rank = self.options.rank
        denoiser.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=self.method.layers))
        for weight in denoiser.parameters():
            if weight.requires_grad:
                weight.data = weight.data.float()  # small updates vanish in 16 bits
        if self.options.gradient_checkpointing:
            denoiser.enable_gradient_checkpointing()
        return denoiser.to(self.accelerator.device)

    def finish(self) -> None:
        options = self.options
        feeds = [(iter(s), options.prior_weight if role == "class" else 1.0) for role, s in self.streams.items()]
        losses = []
        finished_at = self.keep_finished_lora()
        while self.step < options.steps:
            losses.append(self.take_step(feeds * options.accumulate))
            self.step += 1
            if self.step % 10 == 0 or self.step == options.steps:
                loss = self.accelerator.reduce(torch.stack(losses).mean(), "mean")
                self.accelerator.print(f"step {self.step}/{options.steps}  loss {loss:.4f}", flush=True)
                losses.clear()
            if self.step % options.checkpoint_every == 0 and self.step < options.steps:
                self.save(options.out / f"step-{self.step}")
        if self.step != finished_at:
            self.save(options.out)
        for stream in self.streams.values():
            stream.close()
        self.accelerator.end_training()

    def keep_finished_lora(self) -> int | None:
        """Return the step of the LoRA in --out. If the run ends on another, put it among those of the earlier steps."""
        finished = self.options.out / LORA
        if not (self.accelerator.is_main_process and finished.exists()):
            return None
        with safe_open(finished, "pt") as file:
            step = int((file.metadata() or {}).get("ss_steps", self.step))  # people strip a LoRA's metadata
        kept = self.options.out / f"step-{step}" / LORA
        if step != max(self.step, self.options.steps) and not kept.exists():
            write_whole(kept, lambda path: shutil.copyfile(finished, path))
        return step

    def take_step(self, feeds: list[tuple[Iterator[Batch], float]]) -> Tensor:
        # Noise follows from the step's number, so a checkpoint needs no generator state.
        seed = np.random.SeedSequence([self.options.seed, self.step, self.accelerator.process_index])
        generator = torch.Generator(self.accelerator.device).manual_seed(int(seed.generate_state(1, np.uint64)[0]))
        total = torch.zeros((), device=self.accelerator.device)
        for number, (feed, weight) in enumerate(feeds, 1):
            with self.accelerator.no_sync(self.model) if number < len(feeds) else nullcontext():
                loss = batch_loss(self.model, self.method, next(feed), generator) * weight / self.options.accumulate
                self.accelerator.backward(loss)
            total += loss.detach()
        self.accelerator.clip_grad_norm_(self.adapter.values(), 1.0)
        self.optimiser.step()
        self.optimiser.zero_grad()
        return total

    def save(self, folder: Path) -> None:
        """Write the LoRA to `folder`, and replace the checkpoint."""
        if not self.accelerator.is_main_process:
            return
        lora = self.method.rename(self.denoiser, get_peft_model_state_dict(self.denoiser))
        write_whole(folder / LORA, lambda path: save_file(lora, path, self.metadata | {"ss_steps": str(self.step)}))
        tensors = {f"{name}/weight": weight.detach() for name, weight in self.adapter.items()}
        for name, weight in self.adapter.items():
            tensors |= {f"{name}/{key}": value for key, value in self.optimiser.state.get(weight, {}).items()}
        scaler = self.accelerator.scaler
        state = {"step": self.step, "rank": self.options.rank, "scaler": scaler and scaler.state_dict()}
        state |= {"balances": self.balances, "base": Path(self.options.base).absolute().name}
        for role, stream in self.streams.items():
            state[role] = {"snapshot": self.caches[role].snapshot.number, "stream": stream.state_dict()}
        write_whole(self.options.out / CHECKPOINT, lambda path: save_file(tensors, path, {"state": json.dumps(state)}))

    def restore(self, optimiser: torch.optim.Optimizer, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
        moments = {}
        for index, (name, weight) in enumerate(self.adapter.items()):
            weight.data.copy_(tensors[f"{name}/weight"])
            if f"{name}/step" in tensors:
                moments[index] = {key: tensors[f"{name}/{key}"] for key in ("step", "exp_avg", "exp_avg_sq")}
        optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})
        if self.accelerator.scaler and state["scaler"]:
            self.accelerator.scaler.load_state_dict(state["scaler"])


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """Let `write` make a file that takes the place of `path` only once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    write(partial)
    partial.replace(path)


def reopen(path: str, snapshot: int | None) -> lc.Cache:
    """A resumed run stays on its snapshot. If that is gone, the stream says whether the newest will do."""
    try:
        return lc.open(path, snapshot)
    except lc.LatentCacheError:
        return lc.open(path)


def family_of(caches: list[lc.Cache], families: list[str]) -> str:
    for cache in caches:
        if cache.snapshot.model not in families:
            raise lc.LatentCacheError(
                f"{cache.storage.root} is for {cache.snapshot.model}. Encode with --model {' or '.join(families)}."
            )
        families = [cache.snapshot.model]
    return families[0]


def check_controls(cache: lc.Cache) -> None:
    """Refuse a cache with control images that the denoiser would not be given."""
    family, has_pairs = get_family(cache.snapshot.model), PAIR in cache.snapshot.kinds
    count = has_pairs + max((bucket.count("+") for bucket in cache.buckets), default=0)  # as in 64x64+96x48
    most = family.references.most if family.references else 0
    if most is not None and count > most:
        raise lc.LatentCacheError(
            f"{cache.storage.root} has samples with {count} control image{'s' * (count > 1)}, and {family.name} reads "
            f"{most or 'none'}. To train on one, encode with --model flux1-kontext. "
            "Otherwise leave out --pairs and --references."
        )


def default_base(cache: lc.Cache) -> str:
    checkpoint = revealed(cache, "").snapshot.options.checkpoint
    if checkpoint == "":
        raise lc.LatentCacheError(f"{cache.storage.root} does not say where its checkpoint is. Give it as --base.")
    return checkpoint or get_family(cache.snapshot.model).repo


def balanced_shares(cache: lc.Cache) -> dict[str, float] | None:
    """As in kohya, regularisation images make up one half, and the others, by their repeats, the other."""
    if "is_reg" not in cache.fields.names:
        return None
    repeats = {subset.name: subset.repeats for subset in cache.snapshot.subsets if not subset.validation}
    halves: dict[bool, Counter[str]] = {False: Counter(), True: Counter()}
    counted = cache.table(["subset", "is_reg"]).group_by(["subset", "is_reg"]).aggregate([([], "count_all")])
    for row in counted.to_pylist():
        if row["subset"] in repeats:
            halves[row["is_reg"] is True][row["subset"]] += row["count_all"] * repeats[row["subset"]]
    if not all(halves.values()) or halves[True].keys() & halves[False].keys():
        return None
    return {name: count / half.total() for half in halves.values() for name, count in sorted(half.items())}


def batch_loss(model: Any, method: Method, batch: Batch, generator: torch.Generator) -> Tensor:
    if "pair_latents" in batch:  # to an edit model, a pair is a reference of its target's size
        batch = batch | {"references": [batch["pair_latents"]]}
    noisy, timesteps, target = method.corrupt(batch["latents"], generator)
    prediction = lc.denoiser_output(batch, model(**lc.denoiser_inputs(model, batch, noisy, timesteps)))
    error = (prediction.float() - target).square() * batch.get("masks", 1)
    return (error.flatten(1).mean(1) * batch["weights"]).sum() / batch["loss_divisor"]


def noise_like(latents: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(latents.shape, device=latents.device, generator=generator)


def flow(latents: Tensor, generator: torch.Generator, log_shift: float) -> tuple[Tensor, Tensor, Tensor]:
    """Flow matching, at logit-normal noise levels that lean towards noise by a sampler's shift."""
    noise = noise_like(latents, generator)
    sigmas = torch.sigmoid(torch.randn(len(latents), device=latents.device, generator=generator) + log_shift)
    return latents.lerp(noise, sigmas.view(-1, *[1] * (latents.ndim - 1))), sigmas * 1000, noise - latents


def read_checkpoint(options: argparse.Namespace) -> tuple[dict[str, Tensor], dict[str, Any]]:
    path = options.out / CHECKPOINT
    if options.out.exists() and not options.out.is_dir():
        raise lc.LatentCacheError(f"{options.out} is a file. Give --out a folder for the LoRA.")
    if not path.exists():
        if earlier := [*options.out.glob(LORA), *options.out.glob(f"step-*/{LORA}")]:
            raise lc.LatentCacheError(
                f"{earlier[0]} would be overwritten, and has no checkpoint to resume from. Choose another --out."
            )
        return {}, {}
    if not options.resume:
        raise lc.LatentCacheError(f"{options.out} holds an earlier run. Add --resume, or choose another --out.")
    with safe_open(path, "pt") as file:
        names, state = file.keys(), json.loads(file.metadata()["state"])
        if state["rank"] != options.rank:
            raise lc.LatentCacheError(f"{path} has rank {state['rank']}. Resume with --rank {state['rank']}.")
        return {name: file.get_tensor(name).clone() for name in names}, state
