"""Small problems that run alike in one process, as rank None, and under `fully_shard`."""

import sys
from functools import partial

import torch
import torch.distributed as dist
import transformer_cases as texts
import transformers
from strategy_cases import STRATEGIES, make_task
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fastcl.strategies import EWC, GeneratedReplay

DEVICE = "cuda" if "--cuda" in sys.argv else "cpu"

# Sampled labels are drawn per rank, so they agree only in distribution.
FOR_PERCEPTRON = {name: make for name, make in STRATEGIES.items() if name != "ewc sampled"}
# A few steps must show a penalty's effect.
FOR_PERCEPTRON |= {
    name: partial(make, strength=20 if name == "lwf" else 200)
    for name, make in FOR_PERCEPTRON.items()
    if "ewc" in name or name in ("si", "lwf")
}
FOR_PERCEPTRON["ewc auto"] = partial(EWC, strength="auto")
FOR_LLAMA = {
    **{name: FOR_PERCEPTRON[name] for name in ("naive", "gem", "agem", "replay", "si", "lwf")},
    **{name: FOR_PERCEPTRON[name] for name in ("online replay", "der++", "embedding distance")},
    "ewc": partial(EWC, fisher="predicted"),
    "generated": partial(GeneratedReplay, memory_size=6, sample_size=4, max_length=4),
}
METHODS = {"perceptron": FOR_PERCEPTRON, "llama": FOR_LLAMA}


def make_model(kind, is_tied=True):
    """No size divides by both two and three, and the third rank has none of the last two rows."""
    torch.manual_seed(0)
    if kind == "perceptron":
        model = nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 4))
    else:
        config = texts._LLAMA(num_hidden_layers=2, tie_word_embeddings=is_tied, use_cache=False)
        model = transformers.LlamaForCausalLM(config)
    return model.to(DEVICE)


def shard(model, rank, **options):
    if rank is not None:
        mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
        layers = [m for m in model.modules() if type(m).__name__.endswith("DecoderLayer")]
        for unit in [*(layers or [next(model.children())]), model]:
            fully_shard(unit, mesh=mesh, **options)
    return model


def make_samples(kind, task):
    """Twelve. Each text has a label on as many tokens, so the ranks' mean is that of one batch."""
    if kind == "perceptron":
        with torch.random.fork_rng([]):
            torch.manual_seed(task)
            return [*zip(*make_task(task % 2, 12)[0], strict=True)]
    samples = texts.make_texts("llama", task, 12)
    for text in samples:
        text["labels"] = text["labels"].where(
            torch.arange(len(text["labels"])) > len(text["labels"]) - 3, -100
        )
    return samples


def batch_of(samples):
    collate = texts.collate if isinstance(samples[0], dict) else torch.utils.data.default_collate
    batch = collate(samples)
    return [part.to(DEVICE) for part in batch] if isinstance(batch, list) else batch.to(DEVICE)


def share(samples, rank):
    return samples if rank is None else samples[rank :: dist.get_world_size()]


def steps_of(kind, task, rank):
    samples = make_samples(kind, task)
    return [batch_of(share(part, rank)) for part in (samples[:6], samples[6:])]


def loader_of(kind, task, rank):
    """In the first task the first rank has nothing, and in the others the shares are uneven."""
    samples = make_samples(kind, task)[:6]
    if rank is not None:
        ends = [0, task, *range(5, 3 + dist.get_world_size()), 6]
        samples = samples[ends[rank] : ends[rank + 1]]
    size = 2 if kind == "perceptron" else 1  # A text's padding must not depend on its rank.
    return [batch_of(samples[at : at + size]) for at in range(0, len(samples), size)]


def adam(model):
    """Its `eps` is large enough that the rounding of a gradient near zero moves no weight."""
    return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01, eps=1e-4)


def learn(strategy, kind, rank, tasks=range(3), optimizer=None):
    optimizer = optimizer or adam(strategy.model)
    for task in tasks:
        for batch in steps_of(kind, task, rank):
            strategy.step(batch, optimizer)
        strategy.end_task(loader_of(kind, task, rank))
    return weights_of(strategy.model)


def weights_of(model):
    values = model.state_dict().items()
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v.clone() for k, v in values}


def assert_same_weights(by_rank, alone, tolerance=1e-5):
    for weights in by_rank:
        torch.testing.assert_close(weights, alone, rtol=0, atol=tolerance, check_device=False)
