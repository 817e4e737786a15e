"""The report page, in a real browser."""

import shutil

import pytest
from helpers import completion, task, write_lines
from playwright.sync_api import expect, sync_playwright
from runs import lines, refused, toolgym

MARKUP = "</script><img src=x onerror='document.title=1'><!-- $script ${x}"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("install Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic", "--disable-gpu"])


@pytest.fixture
def view(browser, tmp_path):
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda own: own.url.startswith(("file:", "blob:")) or problems.append(own.url))

    def show(run):
        toolgym("view", run, "--out", tmp_path / "page.html")
        page.goto((tmp_path / "page.html").as_uri())
        page.wait_for_selector("article")
        return page

    yield show
    page.close()
    assert not problems


def test_a_training_run_shows_its_curves_and_explains_each_advantage(view, trained_run):
    page = view(trained_run)
    expect(page.locator("figcaption b").first).to_have_text("success")
    page.select_option("#metric", "sampler_gap")
    expect(page.locator("figcaption b").last).to_have_text("sampler_gap")

    records = lines(trained_run / "episodes/train-000001.jsonl")
    chosen = next(record for record in records if record["success"] and record["advantages"][0] > 0)
    group = [record for record in records if record["group"] == chosen["group"]]
    page.select_option("[name=phase]", "train")
    page.select_option("[name=step]", "1")
    expect(page.locator("#count")).to_contain_text(f"of {len(records)}")
    page.select_option("[name=outcome]", "success")
    expect(page.locator("#count")).to_contain_text(f"of {sum(record['success'] for record in records)}")
    page.fill("[name=task]", chosen["task_id"])
    expect(page.locator("article.chosen > p").first).to_contain_text(chosen["task_id"])
    advantages = [f"advantage {value:.3f}" for record in group for value in record["advantages"]]
    expect(page.locator(".advantage")).to_have_text(advantages)
    assert len({card.bounding_box()["y"] for card in page.locator("article").all()}) == 1 < len(group)
    card = page.locator("article.chosen")
    expect(card.locator(".why")).to_contain_text(f"its reward of {chosen['reward']:.3f} less the group's mean")
    expect(card.locator(".change")).to_have_text(f"{chosen['task_id']}: new, ''")
    expect(card.locator(".reference")).to_have_text(f'✓ touch(file_name="{chosen["task_id"]}")')
    expect(card.locator(".step .terms").last).to_contain_text("outcome1.000× 1= 1.000")  # noqa: RUF001


def test_text_stays_text_and_errors_and_failures_can_be_found(view, server, tmp_path):
    rows = [task(["cat('a')"], {"a": MARKUP}, id=f"{n}{MARKUP}", user=f"{n}{MARKUP}") for n in range(130)]

    def answer(request):
        number = int(request["messages"][1]["content"].partition("<")[0])
        name, file = {1: (MARKUP, "a"), 129: ("cat", "b")}.get(number, ("cat", "a"))
        calls = [{"id": "c", "function": {"name": name, "arguments": {"file_name": file}}}]
        return (500, MARKUP) if number == 2 else completion(MARKUP, tool_calls=calls * (len(request["messages"]) == 2))

    server.answer = answer
    file = write_lines(tmp_path / "tasks.jsonl", *rows)
    toolgym("eval", f"env.tasks={file}", f"out={tmp_path / 'run'}", "endpoint.retries=0", *server.options)
    page = view(tmp_path / "run")
    expect(page.locator(".user")).to_have_text(f"0{MARKUP}")
    page.click("#next")
    expect(page.locator("#count")).to_have_text("26 to 50 of 130")
    page.select_option("[name=error]", "any error")
    expect(page.locator(".call > code")).to_contain_text(MARKUP)
    page.locator("#rows tr").last.click()
    expect(page.locator(".call")).to_contain_text('it differs in file_nameReference: cat(file_name="a")')
    page.select_option("[name=error]", "")
    page.select_option("[name=outcome]", "infrastructure")
    expect(page.locator("article")).to_contain_text(f"status 500: {MARKUP}")
    assert page.title() == "run" and page.locator("img").count() == 0


def test_a_folder_that_is_no_run_is_refused(tmp_path, capsys):
    assert "not a run folder" in refused(capsys, "view", tmp_path)
