"""The embedded sampler. Its cache is a tree of tokens, so episodes share all that they have in common."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .attention import Branch, TreePlan
from .sampler import TorchSampler

_ROOT = -1
# Further prompts wait for the next pass, which bounds its memory.
_TOKENS_PER_PASS = 2048


@dataclass
class _Context:
    ids: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)  # Those of the ids that have been read.


class TreeSampler(TorchSampler):
    """Each pass reads the unread tokens of all open requests as one row, be they prompts, results or drawn tokens."""

    tokens_read = 0

    def _forget(self) -> None:
        self._contexts: dict[int, _Context] = {}
        self._slot_of: dict[tuple[int, int], int] = {}  # By the parent's slot and the token.
        self._users: list[int] = []  # Per slot, the number of contexts that pass through it.
        self._free: list[int] = []
        self._tables: dict[tuple[str, int], Tensor] = {}

    def _begin(self, episode: int, ids: list[int]) -> None:
        context = self._contexts.setdefault(episode, _Context())
        read = len(context.slots)
        if context.ids[:read] != ids[:read]:
            pairs = enumerate(zip(context.ids, ids, strict=False))
            self._shorten(context, next((index for index, (old, new) in pairs if old != new), len(ids)))
        context.ids = list(ids)

    def _extend(self, episode: int, token: int) -> None:
        self._contexts[episode].ids.append(token)

    def _drop(self, episode: int) -> None:
        self._shorten(self._contexts.pop(episode, _Context()), 0)
        # The order of the slots decides the rounding, and a resumed run has sampled other things before.
        if not self._contexts:
            self._forget()

    def _shorten(self, context: _Context, length: int) -> None:
        while len(context.slots) > length:
            slot = context.slots.pop()
            self._users[slot] -= 1
            if not self._users[slot]:
                del self._slot_of[context.slots[-1] if context.slots else _ROOT, context.ids[len(context.slots)]]
                self._free.append(slot)

    def _next_logits(self, episodes: list[int]) -> tuple[list[int], Tensor]:
        tokens: list[int] = []
        positions: list[int] = []
        branches, served = [], []
        for episode in episodes:
            context = self._contexts[episode]
            if len(tokens) >= _TOKENS_PER_PASS and len(context.ids) - len(context.slots) > 1:
                continue
            served.append(episode)
            if new := self._assign_slots(context):
                tokens += context.ids[-new:]
                positions += range(len(context.ids) - new, len(context.ids))
                branches.append(Branch(np.array(context.slots), new))

        device = self._policy.device
        if tokens:
            slots = torch.from_numpy(np.concatenate([branch.path[-branch.new :] for branch in branches])).to(device)
            plan = TreePlan(branches, len(self._users), device, partial(self._store_keys, slots))
            self._store(("hidden", 0), slots, self._policy.read_tree(tokens, positions, plan))
            self.tokens_read += len(tokens)
        leaves, leaf_of = torch.tensor([self._contexts[e].slots[-1] for e in served]).unique(return_inverse=True)
        return served, self._policy.logits(self._tables["hidden", 0][leaves.to(device)])[leaf_of.to(device)]

    def _assign_slots(self, context: _Context) -> int:
        """Follow the tree as far as it goes, and grow it from there. Returns the number of tokens added."""
        new = 0
        for token in context.ids[len(context.slots) :]:
            key = context.slots[-1] if context.slots else _ROOT, token
            if key not in self._slot_of:
                if not self._free:
                    self._free.append(len(self._users))
                    self._users.append(0)
                self._slot_of[key] = self._free.pop()
                new += 1
            context.slots.append(self._slot_of[key])
            self._users[context.slots[-1]] += 1
        return new

    def _store_keys(self, slots: Tensor, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return self._store(("keys", layer), slots, keys), self._store(("values", layer), slots, values)

    def _store(self, name: tuple[str, int], slots: Tensor, rows: Tensor) -> Tensor:
        table = self._tables.get(name, rows[:0])
        if len(table) < len(self._users):
            grown = rows.new_empty((2 * len(self._users), *rows.shape[1:]))
            grown[: len(table)] = table
            self._tables[name] = table = grown
        return table.index_copy_(0, slots, rows)
