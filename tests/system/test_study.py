"""The study of the papers' claims: its tasks, and its measures of a policy's behaviour."""

import sys
from pathlib import Path

import pytest
from helpers import run, task

from toolgym.envs import play, play_reference

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from study import behaviour
from study.tasks import INVERTED_SHARE, Hops, TwoSteps

CD, TOUCH = "cd(folder='d')", "touch(file_name='f')"


@pytest.mark.parametrize("env", [TwoSteps(split="validation"), Hops(split="validation", top_k=1)])
def test_the_references_solve_the_tasks(env):
    assert all(play_reference(env, task_id).success for task_id in env.tasks.ids[:100])


@pytest.mark.parametrize(("level", "share"), INVERTED_SHARE.items())
def test_a_level_inverts_its_share_of_the_requests(level, share):
    requests = [turn.user.lower() for each in TwoSteps(split="validation", level=level).tasks for turn in each.turns]
    inverted = ["but first" in text or "before " in text.replace('"before ', "") for text in requests]
    assert sum(inverted) / len(inverted) == pytest.approx(share, rel=0.35)


def test_the_right_calls_in_reverse_order_fail():
    env = TwoSteps(split="validation")
    for task_id in env.tasks.ids[:100]:
        actions = []
        for turn in env.tasks[task_id].turns:
            actions += [*(env.call_format.render([call]) for call in reversed(turn.reference)), "Done."]
        episode = play(env, task_id, actions)
        assert not episode.success and behaviour.misordered([episode])[0]


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([CD, TOUCH], {"misordered": [False], "mistimed": [False], "recovered": [], "useless_calls": [False, False]}),
        ([TOUCH, CD], {"misordered": [True], "mistimed": [True], "recovered": [False], "too_few_calls": [False]}),
        ([TOUCH, CD, TOUCH], {"recovered": [True], "too_many_calls": [True], "useless_calls": [True, False, False]}),
        ([CD], {"misordered": [], "too_few_calls": [True], "too_many_calls": [False]}),
    ],
)
def test_behaviours(calls, expected):
    episode = run(task([CD, TOUCH], {"d/": None, "f": "taken"}), *(f"[{call}]" for call in calls))
    assert {name: getattr(behaviour, name)([episode]) for name in expected} == expected
