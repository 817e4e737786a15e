"""Running a tool under a time limit."""

import contextvars
import ctypes
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
_RING_AGAIN_SECONDS = 1.0  # For a tool that catches every exception.


class Overdue(BaseException):
    """A call ran out of time. It is no `Exception`, so that a tool's own `except Exception` lets it pass."""

    def __init__(self, frame: FrameType | None = None) -> None:
        super().__init__()
        self.frames = [found for found, _ in traceback.walk_stack(frame)] if frame else []  # Where the call was.


def call_method(owner: Any, name: str, arguments: dict[str, Any], seconds: float) -> Any:
    """Return what the method returns, or raise `Overdue`. After that, the call cannot set the owner's attributes."""
    # Only the main thread can be interrupted while it waits. Staying there also suits objects that are tied to it.
    if hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread():
        return _until_alarm(lambda: getattr(owner, name)(**arguments), seconds)

    # A thread cannot be killed. So its `self` is a second object with the same attributes, which can be cut loose.
    if "_second_self" not in vars(owner):
        owner._second_self = object.__new__(type(owner))
    second = owner._second_self
    second.__dict__ = vars(owner)
    try:
        return _in_thread(lambda: getattr(second, name)(**arguments), seconds)
    except Overdue:
        owner.__dict__ = {key: value for key, value in vars(owner).items() if value is not second}
        raise


def _until_alarm(call: Callable[[], T], seconds: float) -> T:
    alarms: list[Overdue] = []

    def ring(number: int, frame: FrameType | None) -> None:
        alarms.append(Overdue(frame))
        raise alarms[-1]

    handler, timer = signal.signal(signal.SIGALRM, ring), signal.getitimer(signal.ITIMER_REAL)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds, _RING_AGAIN_SECONDS)
            result = call()
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
    finally:
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
    if alarms:
        raise alarms[0]
    return result


def _in_thread(call: Callable[[], T], seconds: float) -> T:
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            if not outcome.done():
                outcome.set_exception(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True)
    thread.start()
    if wait([outcome], seconds).done:
        return outcome.result()
    assert thread.ident
    overdue = Overdue(sys._current_frames().get(thread.ident))
    # The thread ends as soon as it runs Python code again. Otherwise an endless loop would slow all later episodes.
    if thread.is_alive():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))
    raise overdue
