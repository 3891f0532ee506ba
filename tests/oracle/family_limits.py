"""Runs a transformers model with a backend's rounding, to choose ids and to measure limits."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from check import row_errors
from family_shapes import END_OF_TEXT
from torch import Tensor
from torch.nn import functional

Limits = dict[str, dict[str, float]]
Round = Callable[[Tensor], Tensor]

PLAIN_TOKENS = 256  # The ids above are special tokens.
MARGIN = 0.3  # In logits: the least distance of a choice of experts or of keys from another.
MARGIN_KEPT = 0.5  # The share of every margin that must be left in every rounded run.
MAX_SPREAD = 3  # The most that the worst simulated error may be, over the median.
RUNS = 5
MEDIAN_FACTOR, WORST_FACTOR = 2, 3
REFERENCE_LIMIT = 5e-5


def unchanged(x: Tensor) -> Tensor:
    return x


def nearest_bf16(x: Tensor) -> Tensor:
    return x.bfloat16().float()


def bf16(x: Tensor) -> Tensor:
    """Each call rounds on a slightly different grid, so two runs differ as two programs would."""
    grid = 2 ** torch.rand(())
    return nearest_bf16(x * grid) / grid


def int8(x: Tensor) -> Tensor:
    groups = torch.unflatten(x, -1, (-1, 32))
    step = groups.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    shift = torch.rand(groups.shape[-2:])
    return (((groups / step + shift).round() - shift) * step).flatten(-2)


@dataclass(frozen=True)
class Rounding:
    inputs: Round = unchanged  # What a weight matrix multiplies.
    weights: Round = unchanged  # Dequantized matrices and embeddings.
    outputs: Round = unchanged  # What a weight matrix gives.
    mixer: Round = unchanged  # Queries, keys, values, probabilities, and a recurrence's inputs.


EXACT = Rounding()
DEVICES = {
    "cpu": Rounding(inputs=int8, mixer=bf16),
    "gpu": Rounding(inputs=bf16, weights=nearest_bf16, outputs=bf16, mixer=bf16),
}


class Simulation(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Steps into torch's functions, to round around them and to see how close each choice is."""

    def __init__(self, model: Any, rounding: Rounding) -> None:
        super().__init__()
        self.model, self.rounding = model, rounding
        self.has_sigmoids = any("e_score" in name for name, _ in model.named_buffers())
        self.last_choice = (torch.empty(0), 0)  # Scores, and how many were taken.
        self.margins: list[Tensor] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        rounding, kwargs = self.rounding, kwargs or {}
        if function is functional.linear:
            x, matrix, *bias = args
            return rounding.outputs(function(rounding.inputs(x), rounding.weights(matrix), *bias))
        if function is torch.matmul:
            return function(*map(rounding.mixer, args))
        result = function(*args, **kwargs)
        if function in (torch.topk, Tensor.topk):
            self.last_choice = (args[0], result[0].shape[-1])
        if function is functional.embedding:
            return rounding.weights(result)
        return rounding.mixer(result) if function is functional.conv1d else result

    def note_margin(self, module: Any, *_: Any) -> None:
        scores, count = self.last_choice
        if type(module).__name__.endswith("Router"):
            # A sigmoid's slope is at most 1/4, so four times its scores move no faster than logits.
            scores = 4 * scores if self.has_sigmoids else scores.log()
        else:  # The error of a sum grows with the root of the count of its terms.
            scores = scores * 2 / math.sqrt(module.index_n_heads)
        ranked = functional.pad(scores, (0, 1), value=-math.inf).sort(descending=True)[0]
        gaps = ranked[..., count - 1] - ranked[..., count]
        self.margins.append(gaps.nan_to_num(1e9, 1e9).flatten())

    def run(self, ids: Tensor, **options: Any) -> tuple[Any, Tensor]:
        """The model's output, and the smallest margin of each token."""
        self.margins = [torch.full((ids.numel(),), 1e9)]
        hooks = [
            module.register_forward_hook(self.note_margin)
            for module in self.model.modules()
            if type(module).__name__.endswith(("Router", "Indexer"))
        ]
        with self:
            output = self.model(ids, **options)
        for hook in hooks:
            hook.remove()
        return output, torch.stack(self.margins).amin(0)

    def run_all(self, sequences: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
        runs = [self.run(torch.tensor([ids]), use_cache=False) for ids in sequences]
        logits = torch.cat([output.logits[0] for output, _ in runs])
        return logits.numpy(), torch.cat([margins for _, margins in runs]).numpy()


def safe_token(model: Any, cache: Any) -> tuple[int, Any] | None:
    """A token whose choices rounding cannot change, and the cache after it."""
    order = torch.randperm(PLAIN_TOKENS)
    if torch.rand(()) < 0.25:  # It cuts n-grams.
        order[0] = END_OF_TEXT
    for candidates in order.tensor_split([8, 40, 120]):
        branches = copy.deepcopy(cache)
        if branches is not None:
            branches.reorder_cache(torch.zeros_like(candidates))
        simulation = Simulation(model, EXACT)
        output, margins = simulation.run(candidates[:, None], cache=branches, use_cache=True)
        for branch in (margins >= MARGIN).nonzero():
            output.cache.reorder_cache(branch)
            return int(candidates[branch]), output.cache
    return None


def choose_ids(model: Any, length: int) -> list[int]:
    """Draws token by token, and steps back where no token is safe."""
    ids: list[int] = []
    caches = [None]
    for _ in range(3 * length + 20):
        if found := safe_token(model, caches[-1]):
            ids.append(found[0])
            caches = [*caches[-15:], found[1]]
        else:
            for _ in range(min(3, len(caches) - 1)):
                ids.pop()
                caches.pop()
        if len(ids) == length:
            return ids
    raise RuntimeError(f"no token is safe near position {len(ids)}; try another seed")


def measure(
    model: Any, sequences: list[list[int]], rows: list[int]
) -> tuple[np.ndarray, Limits] | None:
    """The exact logits of those rows, and each device's limits on them.

    Returns None if some position is so sensitive to rounding that the ids must be drawn again.
    """
    expected, margins = Simulation(model, EXACT).run_all(sequences)
    limits = {"reference": {"median": REFERENCE_LIMIT, "worst": REFERENCE_LIMIT}}
    for device, rounding in DEVICES.items():
        runs = [Simulation(model, rounding).run_all(sequences) for _ in range(RUNS)]
        kept = min((rounded / margins).min() for _, rounded in runs)
        errors = np.stack([row_errors(logits[rows], expected[rows]) for logits, _ in runs])
        median, worst = np.median(errors), errors.max(axis=1).mean()
        print(f"  {device}: median {median:.1e}, worst {worst:.1e}, margins keep {kept:.0%}")
        if kept < MARGIN_KEPT or worst > MAX_SPREAD * median:
            return None
        limits[device] = {
            "median": float(f"{MEDIAN_FACTOR * median:.2e}"),
            "worst": float(f"{WORST_FACTOR * worst:.2e}"),
        }
    return expected[rows], limits
