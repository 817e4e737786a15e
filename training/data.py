"""The tasks and transcripts of a run."""

import logging
from dataclasses import dataclass

from ..envs import InputError, TaskSet
from ..envs.tasks import TaskList, content_of, fingerprint
from ..evals.build import Suite, has_task_file, load_tasks, mix, parts_of
from ..evals.config import EnvOptions
from .config import HeldOutConfig, TrainConfig
from .transcripts import Transcript, read_transcripts

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Data:
    train: Suite
    validation: Suite
    test: Suite
    demonstrations: Suite  # Tasks with a route that the warm-up can show.
    transcripts: list[Transcript]

    @property
    def has_stand_ins(self) -> bool:
        """Whether all the demonstrations are of generated tasks, because the run's own have none."""
        return all(suite.changes for suite in self.demonstrations.parts.values() or [self.demonstrations])

    def hashes(self, config: TrainConfig) -> dict[str, str]:
        tested = (self.test.tasks[task_id] for task_id in self.test.tasks.ids[: config.eval.limit])
        return {
            "tasks_hash": fingerprint(tested),
            "train_tasks_hash": self.train.tasks.fingerprint(),
            "transcripts_hash": fingerprint(transcript.row.value for transcript in self.transcripts),
            **self.test.probe(),
            **{f"train_{name}": value for name, value in self.train.probe().items()},
        }


def load_data(config: TrainConfig) -> Data:
    if parts := parts_of(config.env):
        if config.eval.tasks:
            raise InputError("A mix holds out some of each part's own tasks, so leave eval.tasks= out.")
        loaded = [_load_suites(part, config.eval) for part in parts.values()]
        suites = [mix(config.env, dict(zip(parts, same, strict=True))) for same in zip(*loaded, strict=True)]
    else:
        suites = _load_suites(config.env, config.eval)
    train, validation, test, demonstrations = suites
    tested = min(len(test.tasks), config.eval.limit)
    logger.info("Tasks: %d to train on, %d held out for testing", len(train.tasks), tested)
    if not test.tasks:
        logger.warning("No task can be held out, so no success is reported. Add tasks, or give eval.tasks=FILE.")
    else:
        test.probe()
    transcripts = read_transcripts(config.warmup.transcripts) if config.warmup.transcripts else []
    return Data(train, validation, test, demonstrations, transcripts)


def _load_suites(own: EnvOptions, held_out: HeldOutConfig) -> list[Suite]:
    def load(tasks: str | None, split: str | None) -> TaskSet:
        return load_tasks(own, tasks=tasks, split=split)

    train_split, test_split = own.split or "train", held_out.split or "test"
    if not held_out.tasks and train_split == test_split:
        raise InputError(f"Training and testing would both use the split {train_split!r}.")
    if train_split != "train":
        logger.warning("Training on the split %r, so the held-out tasks may not be unseen.", train_split)
    if own.tasks is None and not has_task_file(own):
        train, validation = load(None, train_split), load(None, "validation")
        test = load(held_out.tasks, held_out.split) if held_out.tasks else load(None, test_split)
    else:
        whole = load(own.tasks, None)
        assert isinstance(whole, TaskList)
        validation = whole.split("validation")
        if held_out.tasks:
            test = load(held_out.tasks, held_out.split)
            train = whole.split(own.split) if own.split else whole.only(set(whole.ids) - set(validation.ids))
        else:
            train, test = whole.split(train_split), whole.split(test_split)
        validation = _without_twins(validation, "validation", test)
        train = _without_twins(train, "training", test, validation)
    if not train:
        raise InputError("No task is left to train on.")
    return [Suite(own, train), Suite(own, validation), Suite(own, test), _demonstrations(own, train)]


def _without_twins(tasks: TaskList, purpose: str, *held_out: TaskSet) -> TaskList:
    """Training on a held-out task under another id would inflate the held-out figure."""
    tested = {content_of(task) for others in held_out for task in others}
    twins = [task.id for task in tasks if content_of(task) in tested]
    if twins:
        named = ", ".join(twins[:20]) + f" and {len(twins) - 20} more" * (len(twins) > 20)
        logger.warning("Left out of %s, as they equal a held-out task: %s", purpose, named)
    return tasks.only(set(tasks.ids) - set(twins))


def _demonstrations(own: EnvOptions, train: TaskSet) -> Suite:
    """The tasks that can be demonstrated. If questions bring only their answers, generated tasks stand in."""
    sample = list(train.sample())
    with Suite(own, train).make_env() as env:
        shown = list(filter(env._has_demonstration, sample))
    if len(shown) == len(sample):
        return Suite(own, train)
    if not shown and own.tasks and "answers" in sample[0].setup:
        generated = dict.fromkeys(("corpus", "retriever"))
        try:
            return Suite(own, load_tasks(own, tasks=None, split="train", **generated), generated)
        except InputError:
            logger.info("The environment has no tasks of its own to warm up on.")
    return Suite(own, TaskList(shown, train.shared))
