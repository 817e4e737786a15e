"""Times the report page of 10,000 episodes in headless Chromium, beside a page of ten."""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from playwright.sync_api import Browser, sync_playwright

REPEATS = 5


def toolgym(*arguments: str) -> None:
    subprocess.run([Path(sys.executable).with_name("toolgym"), *arguments], check=True, stdout=subprocess.DEVNULL)


def seconds_to_show(browser: Browser, file: Path) -> tuple[float, float]:
    """Until the first episode is shown, and from typing a task's id until that task is shown."""
    with browser.new_context() as context:
        page, started = context.new_page(), time.perf_counter()
        page.goto(file.as_uri())
        page.wait_for_selector("article")
        opened = time.perf_counter() - started
        task, started = page.locator("#rows td:first-child").last.inner_text(), time.perf_counter()
        page.fill("[name=task]", task)
        page.locator("#task").get_by_text(task, exact=True).wait_for()
        filtered = time.perf_counter() - started
    return opened, filtered


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for count in (10, 10_000):
            run = Path(scratch, str(count))
            toolgym("eval", "agent=reference", "env.split=train", "env.level=medium", f"limit={count}", f"out={run}")
            started = time.perf_counter()
            toolgym("view", str(run))
            written, page = time.perf_counter() - started, run / "report.html"
            opened, filtered = map(median, zip(*(seconds_to_show(browser, page) for _ in range(REPEATS)), strict=True))
            size = page.stat().st_size / 1e6
            times = f"written in {written:.1f} s, open in {opened:.2f} s, filtered in {filtered:.2f} s"
            print(f"{count} episodes: {size:.1f} MB, {times}")


if __name__ == "__main__":
    main()
