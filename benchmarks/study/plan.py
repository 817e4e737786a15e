"""What the study runs. Every arm of an environment starts from the same warm-up, and has the same budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import behaviour

from toolgym.envs import Episode

# The model is small enough for a CPU to afford the seeds that a difference of 5 points needs.
MODEL = "model=EleutherAI/pythia-31m chat_template=false"
PRECISION = "precision=fp32"  # The default would depend on the CPU.
SEEDS = 6
TEST_TASKS = 500
WARM_UP = "warm-up"
# The warm-up, the reward model and the pilot runs have a seed that no tested run has.
PILOT_SEED, PILOT_TASKS, RATES = 100, 200, (3e-6, 1e-5, 3e-5)
ROOM = "env.split=validation limit=100 samples=4"
REWARD_MODEL_DATA, REWARD_MODEL_FIT = "tasks=1200", f"epochs=2 lr=5e-5 {PRECISION}"


@dataclass(frozen=True)
class Experiment:
    """The options of one environment's runs.

    Attributes:
        arms: Each arm's options. The first arm is the paper's baseline, which the learning rate is chosen for.
        behaviours: The figures to report beside success, by their column's title.
        comparisons: Pairs of a baseline and a method. The first pair tests the paper's claim.
    """

    env_class: str
    env: str
    warmup: str
    budget: str
    rate: float
    arms: dict[str, str]
    behaviours: dict[str, Callable[[Sequence[Episode]], list[bool]]]
    comparisons: tuple[tuple[str, str], ...]

    @property
    def baseline(self) -> str:
        return next(iter(self.arms))


_WARMUP = "warmup.batch_size=8 warmup.lr=2e-4"
# Only the reward differs between arms: no group is dropped or replaced by SFT. The KL term is left out to save time.
_BUDGET = (
    "steps=12 algo.tasks_per_step=12 algo.group_size=4 algo.groups_per_update=4 algo.imitation=0 "
    "algo.skip_flat_groups=false algo.kl=0 algo.log_useful_calls=false"
)
EXPERIMENTS = {
    "filesystem": Experiment(
        env_class="TwoSteps",
        env="sampling.max_new_tokens=40",
        warmup=f"{_WARMUP} warmup.episodes=1600 env.level=mostly_in_order",
        budget=_BUDGET,
        rate=1e-5,
        arms={
            "correctness": "reward=correctness",
            # Calls are matched by their text, and nothing is paid for progress.
            "paper": "reward=procedural reward.match_by_effect=false reward.weights.progress=0 reward.weights.state=1",
            "outcome": "reward=outcome",
            "default": "reward=procedural",
        },
        behaviours={
            "Misordered turns": behaviour.misordered,
            "Turns in which a right call failed": behaviour.mistimed,
            "Success after a failed call": behaviour.recovered,
        },
        comparisons=(("correctness", "paper"), ("outcome", "paper"), ("outcome", "default"), ("paper", "default")),
    ),
    "search": Experiment(
        env_class="Hops",
        env="env.level=mixed env.call_format=search_r1 +env.options.top_k=1 sampling.max_new_tokens=24",
        warmup=f"{_WARMUP} warmup.episodes=800",
        budget=_BUDGET,
        rate=1e-5,
        arms={
            "outcome": "reward=outcome",
            "paper": "reward=trm reward.charge_useless_calls=false",
            # The labels themselves are the scores, as if the reward model were perfect.
            "paper-with-labels": "reward=trm reward.charge_useless_calls=false reward.trm.model=rules",
            "default": "reward=procedural",
        },
        behaviours={
            "Too few searches": behaviour.too_few_calls,
            "Too many searches": behaviour.too_many_calls,
            "Useless searches": behaviour.useless_calls,
        },
        comparisons=(("outcome", "paper"), ("outcome", "paper-with-labels"), ("outcome", "default")),
    ),
}
