"""The GRPO update. It sees tokens and their advantages, and knows nothing of rewards."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from ..agents.policy import Policy
from ..agents.trace import Trace
from ..evals.metrics import RunError
from .config import AlgoConfig
from .learner import Learner
from .losses import clipped_surrogate, kl_estimate


@dataclass
class Example:
    trace: Trace
    advantages: list[float]  # One for each step.
    old: Tensor | None = None  # Log-probabilities before the update. None if the weights have not moved yet.
    reference: Tensor | None = None

    @property
    def token_advantages(self) -> list[float]:
        spans = zip(self.trace.spans, self.advantages, strict=True)
        return [advantage for (start, end), advantage in spans for _ in range(start, end)]


def update(learner: Learner, reference: Policy | None, examples: list[Example], config: AlgoConfig) -> dict[str, float]:
    traces = [example.trace for example in examples]
    if reference is not None:
        for example, scores in zip(examples, _score(reference, traces, learner.budget, config), strict=True):
            example.reference = scores
    if config.epochs * config.minibatches > 1:
        for example, scores in zip(examples, _score(learner.policy, traces, learner.budget, config), strict=True):
            example.old = scores

    # Neighbours stay together, since a group's episodes share most of their tokens.
    count = min(config.minibatches, len(examples))
    parts = [examples[len(examples) * part // count : len(examples) * (part + 1) // count] for part in range(count)]
    has_signal = any(any(example.advantages) for example in examples)
    logs: dict[str, list[float]] = defaultdict(list)
    for part in parts * config.epochs:
        metrics = backward(learner, part, config)
        if metrics["sampler_gap"] > config.max_gap:
            raise RunError(
                f"The sampler's log-probabilities are {metrics['sampler_gap']:.3f} from the learner's on average, "
                f"above algo.max_gap={config.max_gap}. The two do not hold the same model."
            )
        # Adam would blow up the rounding noise of an otherwise empty gradient.
        metrics |= learner.step() if has_signal else {"grad_norm": 0.0}
        for name, value in metrics.items():
            if math.isfinite(value):
                logs[name].append(value)
    return {name: fmean(values) for name, values in logs.items()}


def backward(learner: Learner, examples: Sequence[Example], config: AlgoConfig) -> dict[str, float]:
    """Set the gradients for one optimiser step. Episodes share hidden states, but each is clipped on its own."""
    seen: dict[str, list[Tensor]] = defaultdict(list)

    def token_loss(indices: list[int], logprobs: Tensor, entropy: Tensor) -> Tensor:
        batch = [examples[index] for index in indices]
        olds = [example.old for example in batch if example.old is not None]
        old = torch.cat(olds) if olds else logprobs.detach()
        advantages = logprobs.new_tensor([value for example in batch for value in example.token_advantages])
        loss, clipped = clipped_surrogate(logprobs, old, advantages, config.clip)
        if references := [example.reference for example in batch if example.reference is not None]:
            divergence = kl_estimate(logprobs, torch.cat(references))
            loss = loss + config.kl * divergence
            seen["kl"].append(divergence.detach())
        sampled = logprobs.new_tensor([value for example in batch for value in example.trace.logprobs])
        seen["sampler_gap"].append((sampled - old).abs())
        seen["clipped"].append(clipped.float())
        seen["entropy"].append(entropy.detach())
        return loss

    loss = learner.backward([example.trace for example in examples], token_loss, config.temperature)
    return {"loss": loss} | {name: torch.cat(values).mean().item() for name, values in seen.items()}


@torch.no_grad()
def _score(policy: Policy, traces: Sequence[Trace], budget: int, config: AlgoConfig) -> list[Tensor]:
    scores: dict[int, Tensor] = {}
    for batch in policy.pack(traces, budget):
        logprobs, _ = policy.logprobs([traces[index] for index in batch], config.temperature)
        scores.update(zip(batch, logprobs.split([len(traces[index].trained) for index in batch]), strict=True))
    return [scores[index] for index in range(len(traces))]
