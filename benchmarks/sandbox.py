"""Time a call that uses sympy in a new sandboxed interpreter, and in a fresh, unconfined Python process."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

from toolgym.envs.python import PythonEnv

CODE = "import sympy\nx = sympy.Symbol('x')\nprint(sympy.expand((x + 1) ** 3), sympy.factorint(360))"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sandbox", default="local")
    parser.add_argument("--repeats", type=int, default=20, help="the median of these counts")
    arguments = parser.parse_args()

    def fresh() -> str:
        return subprocess.check_output([sys.executable, "-c", CODE], text=True).strip()

    with PythonEnv(sandbox=arguments.sandbox) as env:

        def first_call() -> str:
            env.reset(seed=0)
            return env.python(CODE)

        ways: dict[str, Callable[[], str]] = {
            "fresh_interpreter": fresh,
            "first_call": first_call,
            "later_call": lambda: env.python(CODE),
        }
        expected = fresh()
        timings: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(arguments.repeats):
            for name, call in ways.items():
                started = time.perf_counter()
                assert call() == expected
                timings[name].append(1000 * (time.perf_counter() - started))
    medians = {name: round(statistics.median(values), 2) for name, values in timings.items()}
    speedup = round(medians["fresh_interpreter"] / medians["first_call"], 1)
    print(json.dumps({"sandbox": arguments.sandbox, "milliseconds": medians, "speedup": speedup}, indent=2))


if __name__ == "__main__":
    main()
