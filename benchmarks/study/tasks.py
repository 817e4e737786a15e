"""The study's environments. Their tasks leave room for the papers' effects, and suit a model of 31M parameters."""

import random
from dataclasses import replace

from toolgym.envs import Task, Turn
from toolgym.envs.filesystem import FilesystemEnv
from toolgym.envs.filesystem.generator import LEVELS
from toolgym.envs.filesystem.goals import GOALS, Goal
from toolgym.envs.filesystem.scene import Scene
from toolgym.envs.search import SearchEnv
from toolgym.envs.tasks.task_sets import SeededTasks, TaskSet

TURNS, MAX_CALLS = 2, 7
MAX_STEPS = MAX_CALLS + TURNS + 2  # Each turn ends with a reply, and two steps are left for mistakes.
# For each level, the share of requests that name the second step before the first.
INVERTED_SHARE = {"mostly_in_order": 0.02, "often_inverted": 0.5}
_EASY_GOALS = [goal for goal in GOALS if goal.easy]
_FIRST_GOALS = [
    goal
    for goal in _EASY_GOALS
    if goal.name in ("create", "create_with_text", "create_in_new_folder", "rename", "duplicate", "move")
]
_IN_ORDER = ("{first}, then {second}", "first {first}, and then {second}", "{first}. After that, {second}")
_INVERTED = ("{second}, but first {first}", "before you {second}, {first}", "{second}. Before that, {first}")


class TwoStepTasks(SeededTasks):
    """Each request has two steps, and the second needs the first. A turn starts where the one before it ended."""

    levels = INVERTED_SHARE

    def make(self, task_id: str) -> Task:
        rng = random.Random(task_id)
        while True:
            scene = Scene(rng, self.split)
            turns = tuple(self._request(scene) for _ in range(TURNS))
            if sum(len(turn.reference) for turn in turns) <= MAX_CALLS:
                files = dict(sorted(scene.files.items()))
                return Task(task_id, turns, {"files": files}, LEVELS["easy"].tools, MAX_STEPS)

    def _request(self, scene: Scene) -> Turn:
        rng, opening = scene.rng, "back in the top folder, " if scene.cwd else ""
        scene.subject = None
        scene.place = scene.add_folder(()) if rng.random() < 0.5 else ()
        scene.go(scene.place)
        if scene.place:
            first, goals = f'go into "{scene.place[-1]}"', _EASY_GOALS
        else:
            first = _clause(scene, rng.choice(_FIRST_GOALS))
            reach = ("any",) if scene.subject and scene.subject.folder else ("any", "nearby")
            goals = [goal for goal in _EASY_GOALS if goal.continues in reach]
        wordings = _INVERTED if rng.random() < INVERTED_SHARE[self.level] else _IN_ORDER
        second = _clause(scene, rng.choice(goals))
        text = opening + rng.choice(wordings).format(first=first, second=second)
        return scene.end_turn(f"{text[0].upper()}{text[1:]}.")


def _clause(scene: Scene, goal: Goal) -> str:
    slots, subject = goal.build(scene)
    scene.subject = subject and replace(subject, phrase=subject.name)
    # A quoted name has the same tokens in the request as in a call, so that few failures come from miscopying it.
    quoted = {slot: value if slot == "text" else f'"{value}"' for slot, value in slots.items()}
    return scene.rng.choice(goal.wordings[:-1]).format(**quoted)


class TwoSteps(FilesystemEnv):
    def default_tasks(self, split: str | None, level: str | None) -> TaskSet:
        return TwoStepTasks(split or "train", level or "often_inverted")


class Hops(SearchEnv):
    """The generated questions of one to three hops. An answer has the same tokens as it has in a passage."""

    answer_form = "<answer> {} </answer>"
