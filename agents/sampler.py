"""What the rollout loop asks of a sampler, and the part that the torch samplers share."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal, Protocol

import torch
from torch import Tensor

from .packed import pack_linears
from .policy import Policy


@dataclass(frozen=True)
class Request:
    episode: int  # Names the cache, which is kept until `release`.
    ids: list[int]  # The whole context.
    max_tokens: int
    temperature: float  # 0 is greedy.
    seed: str
    stop_ids: Collection[int] = ()
    should_stop: Callable[[list[int]], bool] = lambda ids: False


@dataclass
class Completion:
    episode: int
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # Under the request's temperature, or 1 if it is greedy.
    finish: Literal["stop", "length"] | None = None

    def add(self, request: Request, token: int, logprob: float) -> bool:
        """Returns whether that was the last."""
        self.ids.append(token)
        self.logprobs.append(logprob)
        if token in request.stop_ids or request.should_stop(self.ids):
            self.finish = "stop"
        elif len(self.ids) >= request.max_tokens:
            self.finish = "length"
        return self.finish is not None


class Sampler(Protocol):
    def submit(self, request: Request) -> None: ...

    def step(self) -> list[Completion]:
        """Advance the open requests, and return those that have finished."""

    def release(self, episode: int) -> None: ...

    def rest(self) -> None:
        """No request is open, and the learner may need the memory."""

    def sync(self, policy: Policy) -> None:
        """Take the policy's weights, and forget all that the old ones computed."""


class TorchSampler(ABC):
    """Draws from the full distribution: a checkpoint's own top-k, top-p and penalties play no part."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy.frozen_copy(policy.dtype)
        packs = policy.device.type == "cpu" and policy.dtype == torch.float32
        self._packed = pack_linears(self._policy.model) if packs else {}
        self._open: dict[int, tuple[Request, Completion, random.Random]] = {}
        self._forget()

    @abstractmethod
    def _begin(self, episode: int, ids: list[int]) -> None:
        """Set the episode's context."""

    @abstractmethod
    def _extend(self, episode: int, token: int) -> None: ...

    @abstractmethod
    def _next_logits(self, episodes: list[int]) -> tuple[list[int], Tensor]:
        """Some of the episodes, and the logits of each one's next token."""

    @abstractmethod
    def _drop(self, episode: int) -> None: ...

    @abstractmethod
    def _forget(self) -> None: ...

    def submit(self, request: Request) -> None:
        self._open[request.episode] = request, Completion(request.episode), random.Random(request.seed)
        self._begin(request.episode, request.ids)

    def release(self, episode: int) -> None:
        self._open.pop(episode, None)
        self._drop(episode)

    def rest(self) -> None:  # noqa: B027
        """The cache went with the last episode."""

    @torch.no_grad()
    def sync(self, policy: Policy) -> None:
        plain = dict(self._policy.model.named_parameters())
        for name, weight in policy.sampling_weights():
            if name in plain:
                plain[name].copy_(weight)
            for module, kind in self._packed.get(name, ()):
                module.load(kind, weight)
        self._open.clear()
        self._forget()

    @torch.no_grad()
    def step(self) -> list[Completion]:
        episodes, logits = self._next_logits(sorted(self._open))
        served = [self._open[episode] for episode in episodes]
        temperatures = [request.temperature for request, _, _ in served]
        tokens, logprobs = draw(logits, temperatures, [rng.random() for _, _, rng in served])
        finished = []
        for (request, completion, _), token, logprob in zip(served, tokens, logprobs, strict=True):
            if completion.add(request, token, logprob):
                finished.append(self._open.pop(request.episode)[1])
            else:
                self._extend(request.episode, token)
        return finished


def draw(logits: Tensor, temperatures: list[float], uniforms: list[float]) -> tuple[list[int], list[float]]:
    """A token for each row, from that row's own random number, so that no row depends on the rest of the batch."""
    scale = logits.new_tensor(temperatures)[:, None]
    logprobs = torch.log_softmax(logits / scale.where(scale > 0, 1.0), dim=-1)
    cumulative = logprobs.exp().cumsum(-1)
    total = cumulative[:, -1:]
    if not total.isfinite().all():
        raise FloatingPointError("The model's logits are not finite.")
    # A threshold above 0 and at most the total never picks a token of probability 0.
    tokens = torch.searchsorted(cumulative, total * total.new_tensor([1 - uniform for uniform in uniforms])[:, None])
    if 0 in temperatures:
        tokens = tokens.where(scale > 0, logits.argmax(-1, keepdim=True))
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()
