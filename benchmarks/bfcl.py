"""Times the replay of BFCL's 800 multi-turn references, beside its own checker on the same calls."""

import importlib
import sys
import time

from toolgym.envs import play_reference
from toolgym.envs.bfcl import BFCLEnv
from toolgym.envs.bfcl.categories import MULTI_TURN
from toolgym.envs.bfcl.release import release, wheel


def ours() -> int:
    env = BFCLEnv()
    return sum(play_reference(env, task_id).success for task_id in env.tasks.ids)


def official() -> int:
    checker = importlib.import_module("bfcl_eval.eval_checker.multi_turn_eval.multi_turn_checker").multi_turn_checker
    entries = [entry for category in MULTI_TURN for entry in release("v4").entries(category)]
    return sum(checker([[t] for t in e["ground_truth"]], e["ground_truth"], e, "", "m")["valid"] for e in entries)


def main() -> None:
    sys.path.insert(0, str(wheel("v4")))
    seconds = []
    for replay in (ours, official):
        started = time.perf_counter()
        passed = replay()
        seconds.append(time.perf_counter() - started)
        print(f"{replay.__name__}: {passed} of 800 pass, in {seconds[-1]:.1f} s")
    print(f"ours takes {seconds[0] / seconds[1]:.1f} times as long")


if __name__ == "__main__":
    main()
