"""The tasks and transcripts of a run, and the order in which they are met."""

import functools
import logging
import random
from dataclasses import dataclass

from ..envs import InputError, TaskSet
from ..envs.tasks import TaskList, fingerprint
from ..evals.build import Suite, load_tasks
from .config import TrainConfig
from .transcripts import Transcript, read_transcripts

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Data:
    train: Suite
    validation: Suite
    test: Suite
    transcripts: list[Transcript]

    def hashes(self, config: TrainConfig) -> dict[str, str]:
        tested = (self.test.tasks[task_id] for task_id in self.test.tasks.ids[: config.eval.limit])
        return {
            "tasks_hash": fingerprint(tested),
            "train_tasks_hash": self.train.tasks.fingerprint(),
            "transcripts_hash": fingerprint(transcript.row.value for transcript in self.transcripts),
        }


def load_data(config: TrainConfig) -> Data:
    def load(tasks: str | None, split: str | None) -> TaskSet:
        return load_tasks(config.env, tasks=tasks, split=split)

    own, held_out = config.env, config.eval
    train_split, test_split = own.split or "train", held_out.split or "test"
    if not held_out.tasks and train_split == test_split:
        raise InputError(f"Training and testing would both use the split {train_split!r}.")
    if train_split != "train":
        logger.warning("Training on the split %r, so the held-out tasks may not be unseen.", train_split)
    if own.tasks is None:
        train, validation = load(None, train_split), load(None, "validation")
        test = load(held_out.tasks, held_out.split) if held_out.tasks else load(None, test_split)
    else:
        whole = load(own.tasks, None)
        assert isinstance(whole, TaskList)
        validation = whole.split("validation")
        if held_out.tasks:
            test = load(held_out.tasks, held_out.split)
            kept_back = set(validation.ids)
            train = whole.split(own.split) if own.split else TaskList(t for t in whole if t.id not in kept_back)
        else:
            train, test = whole.split(train_split), whole.split(test_split)
        train = _without_twins(train, test)
    if not train:
        raise InputError("No task is left to train on.")
    logger.info("Tasks: %d to train on, %d held out for testing", len(train), min(len(test), held_out.limit))
    if not test:
        logger.warning("No task can be held out, so no success is reported. Add tasks, or give eval.tasks=FILE.")
    transcripts = read_transcripts(config.warmup.transcripts) if config.warmup.transcripts else []
    return Data(Suite(own, train), Suite(own, validation), Suite(own, test), transcripts)


def _without_twins(train: TaskSet, test: TaskSet) -> TaskSet:
    """Training on a test task under another id would inflate the held-out figure."""

    def contents(tasks: TaskSet) -> dict[str, str]:
        return {task.id: repr(([turn.user for turn in task.turns], task.setup)) for task in tasks}

    tested = set(contents(test).values())
    twins = {task_id: None for task_id, content in contents(train).items() if content in tested}
    if twins:
        logger.warning("Left out of training, as they equal a test task: %s", ", ".join(twins))
    return TaskList(task for task in train if task.id not in twins)


@functools.lru_cache(maxsize=2)
def _shuffled(size: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(size), size)


def draws(size: int, seed: str, start: int, count: int) -> list[int]:
    """A stretch of an endless run of shuffled epochs. It has no state, so a resumed run meets the same order."""
    return [_shuffled(size, f"{seed}/{index // size}")[index % size] for index in range(start, start + count)]
