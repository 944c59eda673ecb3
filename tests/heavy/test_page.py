"""The page of `zmqvec watch`, in headless Chromium."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zmqvec
from tests.heavy.browser import chromium
from tests.support.faulty_envs import WALK, Trap
from tests.support.operating import report
from tests.support.tools import need_module
from tests.support.watching import MARKUP, StandIns, Watch, malformed, marked_up
from tests.support.workers import Worker, wait_until

need_module("playwright")
from playwright.sync_api import expect  # noqa: E402

expect.set_options(timeout=40_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@contextlib.contextmanager
def looking(browser, *workers):
    """Yield a tab that shows these workers. It must log no error, and load nothing from elsewhere."""
    problems, urls = [], []
    with Watch(*workers) as watch, browser.new_page(viewport={"width": 1440, "height": 900}) as tab:
        tab.on("pageerror", problems.append)
        tab.on("console", lambda message: problems.append(message.text))
        tab.on("request", lambda request: urls.append(request.url))
        tab.goto(watch.url)
        yield tab
        assert problems == []
        assert [url for url in urls if not url.startswith((watch.url.partition("?")[0], "data:"))] == []


def assert_fits(tab):
    for width in (1440, 800, 360):
        tab.set_viewport_size({"width": width, "height": 900})
        expect(tab.locator("body")).to_have_js_property("scrollWidth", width)


def test_a_pool_from_idle_to_busy_to_failing(browser, tmp_path):
    trap = Trap(tmp_path / "trap")
    flags = ["CartPole-v1", f"walk={WALK}", "--allow-watch", "--allow-kwarg", "trap", "--max-envs", 3]
    with contextlib.ExitStack() as stack:
        first, second = (stack.enter_context(Worker(*flags)) for _ in range(2))
        tab = stack.enter_context(looking(browser, first.address, second.address))
        expect(tab.locator("#health")).to_have_text("All workers are up")
        expect(tab.locator("#clients")).to_contain_text("No one uses these workers")

        poles = zmqvec.connect(first.address, env="CartPole-v1", num_envs=2, render_mode="rgb_array")
        stack.enter_context(poles).reset(seed=0)
        picture = tab.get_by_alt_text("Env 1")
        expect(picture).to_have_js_property("naturalHeight", 200)
        upright = picture.get_attribute("src")
        for _ in range(25):
            poles.step(np.ones(2, int))
        expect(picture).not_to_have_attribute("src", upright)
        expect(tab.locator("#returns-of")).to_contain_text(re.compile(r"CartPole-v1 \d"))
        tab.hover("#speed")
        expect(tab.locator("#speed .readout")).to_contain_text(report(first)["clients"][0])

        walks = zmqvec.connect(second.address, env="walk", num_envs=1, env_kwargs={"trap": trap.path})
        stack.enter_context(walks).reset(seed=0)
        tab.locator("button.client", has_text="1 × walk").click()  # noqa: RUF001
        expect(tab.locator("#pictures")).to_contain_text("render_mode")

        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(zmqvec.connect, first.address, env="walk", num_envs=3, wait=90)
            trap.set("wait", 1)
            walks.step_async(np.zeros(1, int))
            try:
                expect(tab.locator(".client.waiting")).to_contain_text("Needs room for 3 envs")
            finally:
                poles.close()
            waiting.result().close()
        first.kill()
        expect(tab.locator("#health .pill")).to_have_text(["1 worker down", "1 batch hung"])
        expect(tab.locator("#events")).to_contain_text("Batch hangs")
        tab.click("[data-state=hung]")
        expect(tab.locator("dialog tbody tr")).to_contain_text(re.compile(r"walk.*hung \d+ s"))
        tab.keyboard.press("Escape")
        trap.release()
        walks.step_wait()
        first.start()
        expect(tab.locator("#health")).to_have_text("All workers are up")
        expect(tab.locator("#events")).to_contain_text("Worker restarted")
        expect(tab.locator("dialog")).to_be_hidden()


def test_fifty_workers_fit_and_are_asked_for_pictures_only_while_those_can_be_seen(browser):
    with Worker("CartPole-v1") as worker, zmqvec.connect(worker.address, num_envs=4):
        status = report(worker)

    def answer(number, request):
        picture = {"index": number, "image": np.full((8, 8, 3), number, np.uint8)}
        return {"status": status} if request["op"] == "status" else {"pictures": [picture]}

    def asks_for_pictures():
        """Tell whether any were asked for while all the workers were asked twice for their status."""
        before = workers.asked.copy()
        wait_until(lambda: tab.wait_for_timeout(100) or workers.asked["status"] > before["status"] + 100)
        return workers.asked["pictures"] > before["pictures"]

    with StandIns(50, answer) as workers, looking(browser, *workers.addresses) as tab:
        expect(tab.locator("[data-state=up]")).to_have_count(50)
        expect(tab.locator("#clients")).to_contain_text("200 × CartPole-v1 on 50 workers")  # noqa: RUF001
        expect(tab.locator("#pictures img")).to_have_count(8)
        tab.click("#pause")
        wait_until(lambda: not asks_for_pictures(), "a paused page to stop asking")
        tab.click("#pause")
        wait_until(asks_for_pictures, "the page to ask again")
        assert_fits(tab)
        tab.locator(".card").last.scroll_into_view_if_needed()
        wait_until(lambda: not asks_for_pictures(), "a page to stop asking for what is out of view")


def test_a_peers_words_stay_text_and_its_nonsense_breaks_nothing(browser):
    def answer(number, request):
        return (marked_up if number == 8 else malformed)(number, request)

    words = MARKUP.partition("\x1b")[0]
    with StandIns(9, answer) as workers, looking(browser, *workers.addresses) as tab:
        tab.locator("button.client", has_text=words).click()
        for part in ("#pictures-of", "#pictures", "#events", ".client.waiting >> nth=-1"):
            expect(tab.locator(part)).to_contain_text(words)
        for address in workers.addresses:
            tab.click(f"[data-worker='{address}']")
            expect(tab.locator("dialog h2")).to_contain_text(address)
            tab.click("#close")
        assert tab.locator("#details").text_content().count(words) == 6
        assert tab.locator("main img, dialog img, body script").count() == 0 and tab.title() != "1"
        assert not re.search("NaN|undefined|null|Infinity", tab.locator("main").text_content())
        assert_fits(tab)


def test_the_page_needs_its_name_and_token_and_says_when_its_server_is_gone_or_new(browser):
    with StandIns(1, lambda *_: {"status": {}}) as workers, browser.new_page() as tab:
        with Watch(*workers.addresses) as watch:
            assert tab.goto(f"http://rebound.test:{watch.port}/api/pool").status == 421
            tab.goto(watch.url)
            tab.reload()
            expect(tab.locator("#health")).to_have_text("All workers are up")
            assert tab.context.cookies() == []
            assert tab.goto(watch.url.partition("?")[0]).status == 403
            tab.goto(watch.url)
            expect(tab.locator("#health")).to_have_text("All workers are up")
        expect(tab.locator("#health")).to_contain_text("does not answer")
        with Watch(*workers.addresses, "--port", watch.port):
            expect(tab.locator("#health")).to_contain_text("has a new token")
