"""What the study runs. Every arm of an environment starts from its seed's warm-up, and has the same budget."""

from dataclasses import dataclass, field

SEEDS = (0, 1, 2)
TEST_TASKS = 300
WARM_UP = "warm-up"
STEPS = 12
# The rate is chosen on validation tasks, after the first half of a run, with a seed that the study does not use.
TUNING_SEED, TUNING_STEPS, TUNING_TASKS, RATES = 100, 6, 150, (1e-5, 3e-5)


@dataclass(frozen=True)
class Arm:
    options: str
    seeds: tuple[int, ...] = SEEDS
    against: str | None = None  # The arm that it is compared with, if that is not the method.


@dataclass(frozen=True)
class Experiment:
    """The first two arms are the baseline and the method. The others are its ablations."""

    env: str
    warmup: str
    budget: str
    rate: float
    arms: dict[str, Arm]
    further_tests: dict[str, str] = field(default_factory=dict)  # For the warm-up and the first two arms.

    @property
    def main_arms(self) -> list[str]:
        return list(self.arms)[:2]


# No group is dropped, so a denser reward gets no more optimiser steps. The KL term is left out to save its pass.
_SHARED = (
    "algo.group_size=4 algo.groups_per_update=3 algo.imitation=0 algo.skip_flat_groups=false "
    "algo.kl=0 algo.log_useful_calls=false"
)
# The paper's reward: calls are matched by their text, and nothing is paid for progress.
_PROCEDURAL = "reward=procedural reward.match_by_effect=false reward.weights.progress=0"
_PAPER = f"{_PROCEDURAL} reward.weights.state=1"
EXPERIMENTS = {
    "filesystem": Experiment(
        env="env=filesystem env.level=easy sampling.max_new_tokens=64",
        warmup="env=filesystem env.level=easy warmup.episodes=128",
        budget=f"algo.tasks_per_step=12 algo.temperature=0.8 {_SHARED}",
        rate=3e-5,
        arms={
            "correctness": Arm("reward=correctness"),
            "procedural": Arm(_PAPER),
            "outcome": Arm("reward=outcome", (0,)),
            "no-error": Arm(f"{_PAPER} reward.weights.error=0", (0,)),
            # With one user turn, the outcome is the state term under another name.
            "no-order-and-state": Arm(
                f"{_PROCEDURAL} reward.weights.order=0 reward.weights.state=0 reward.weights.outcome=0", (0,)
            ),
            "plain-ndcg": Arm(f"{_PAPER} reward.forgive_detours=false reward.any_working_order=false", (0,)),
        },
        further_tests={"challenge": "env=filesystem env.level=easy env.split=challenge sampling.max_new_tokens=64"},
    ),
    "search": Experiment(
        env="env=search env.level=medium sampling.max_new_tokens=48",
        # A model that has never seen the Python tool scores 0 there, and then no transfer could show.
        warmup="env=mix env.parts.filesystem.weight=0 +env.parts.search.level=medium warmup.episodes=64",
        budget=f"algo.tasks_per_step=9 {_SHARED}",
        rate=1e-5,
        arms={
            "outcome": Arm("reward=outcome"),
            "trm": Arm("reward=trm algo.estimator=per_step"),
            "trm-pooled": Arm("reward=trm algo.estimator=pooled", (0,)),
            # The paper's alpha may be too small to act in so few steps. These show what the term does when it counts.
            "heavy": Arm("reward=trm algo.estimator=per_step reward.weights.trm=0.5", (0,)),
            "heavy-pooled": Arm("reward=trm algo.estimator=pooled reward.weights.trm=0.5", (0,), against="heavy"),
        },
        further_tests={"python": "env=python env.level=easy sampling.max_new_tokens=64"},
    ),
}
