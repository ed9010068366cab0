import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from conftest import CLASSES, LANGUAGE, MARKUP, Scratch, wait_for

RUNS = ["characters", "words", "moods", "vectors"]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    scratch = Scratch(tmp_path_factory.mktemp("runs"))
    (scratch.path / "markup.txt").write_text(f"fox {MARKUP} lazy\n" * 300)
    learned = f"{LANGUAGE} --set train.learning_rate=0.02 --set train.epochs=3"
    scratch.run(f"train char-lm {learned} --out characters")
    scratch.run(f"train word-lm {learned.replace('text.txt', 'markup.txt')} --set words.tokenised=yes --out words")
    scratch.run(f"train classify {CLASSES} --out moods")
    scratch.run("train word2vec --data markup.txt --threads 1 --out vectors")
    with scratch.start(f"serve {' '.join(RUNS)} --port 0 --device cpu") as server:
        scratch.address = server.stdout.readline().strip()
        yield scratch
        server.kill()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium") or shutil.which("google-chrome"), args=QUIET
        )


@pytest.fixture(params=[360, 1280], ids=["phone", "desktop"])
def page(browser, trained, request):
    # Without the pages' policy, so that it cannot hide markup that got through.
    page = browser.new_page(viewport={"width": request.param, "height": 740}, bypass_csp=True)
    addresses, errors = [], []
    page.on("request", lambda request: addresses.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    assert not errors and page.evaluate("window.hacked") is None and page.locator("img, body script").count() == 0
    assert all(address.startswith((trained.address, "file:", "data:")) for address in addresses)
    assert page.evaluate("document.documentElement.scrollWidth") <= request.param
    page.close()


def choose(page, trained, name):
    page.goto(trained.address)
    page.get_by_role("button", name=name, exact=True).click()


def test_a_language_model_suggests_and_writes(page, trained):
    choose(page, trained, "characters")
    page.get_by_label("Prompt").fill("fox extraord")
    page.get_by_role("button", name="…inarily").click()
    expect(page.get_by_label("Prompt")).to_have_value("fox extraordinarily")
    page.get_by_label("Length").fill("50")
    page.get_by_label("Temperature").fill("0")
    page.get_by_role("button", name="Write").click()
    expected = trained.json("generate characters --prompt 'fox extraordinarily' --length 50 --temperature 0")["text"]
    wait_for(lambda: page.locator("#written").text_content() == expected)


def test_markup_in_a_prompt_or_a_sample_stays_text(page, trained):
    choose(page, trained, "words")
    page.get_by_label("Prompt").fill(f"{MARKUP} lazy fox")
    expect(page.locator("#suggestions")).to_contain_text(MARKUP)
    page.get_by_role("button", name="Write").click()
    expect(page.locator("#written")).to_contain_text(MARKUP)
    expect(page.locator("#given")).to_contain_text(MARKUP)


def test_a_classifier_shows_bars(page, trained):
    choose(page, trained, "moods")
    for text, label in [("tears", "sad"), (f"fury {MARKUP} fury", MARKUP)]:
        page.get_by_label("Text").fill(text)
        share = trained.json(f"predict moods '{text}'")["probabilities"][label]
        expect(page.locator("#probabilities li").first).to_have_text(f"{label}{100 * share:.1f}%")
        fill, track = (
            page.locator(f"#probabilities .{part}").first.bounding_box()["width"] for part in ("fill", "track")
        )
        assert fill / track == pytest.approx(share, abs=0.02)


def test_vectors_show_neighbours_and_name_an_unknown_word(page, trained):
    choose(page, trained, "vectors")
    page.get_by_label("Word", exact=True).fill(f"{MARKUP}?")
    expect(page.get_by_role("alert")).to_have_text(f"there is no vector for '{MARKUP}?'")
    page.get_by_label("Word", exact=True).fill("fox")
    expect(page.locator("#neighbours .name")).to_have_text(
        [line["word"] for line in trained.lines("vectors similar vectors fox")]
    )
    page.get_by_role("button", name=MARKUP).click()
    expect(page.get_by_role("button", name="fox")).to_be_visible()


def test_the_page_works_under_its_own_policy(browser, trained):
    page = browser.new_page()
    choose(page, trained, "moods")
    expect(page.locator("#probabilities .fill").first).to_have_attribute("style", re.compile("width"))
    expect(page.locator("#probabilities .track").first).to_have_css("height", "14px")


@pytest.mark.parametrize(("run", "charts"), [("words", 2), ("moods", 3)])
def test_a_report_shows_its_plots_and_keeps_markup_as_text(page, trained, run, charts):
    page.goto((trained.path / run / "report.html").as_uri())
    expect(page.locator("main")).to_contain_text(MARKUP)
    expect(page.locator("svg")).to_have_count(charts)
    expect(page.locator("svg").first).to_contain_text("best: epoch")
