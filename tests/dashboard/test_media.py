import csv
import io
import sys
import urllib.error
import urllib.request

import PIL.Image
import pytest
from playwright.sync_api import expect

from tests.dashboard.jobs import logs_media
from tests.dashboard.jobs.logs_media import HOSTILE, LONG, reward
from tests.support.scripts import Scripts, warnings
from tests.support.supervised import eventually
from tests.support.writing import WrittenRun
from tracker import Image
from tracker.runners.probe.events import MediaEvent

# The browser's own encoder, since no other need be installed.
RECORD_A_FILM = """async () => {
    const canvas = Object.assign(document.createElement("canvas"), {width: 48, height: 32});
    const recorder = new MediaRecorder(canvas.captureStream(), {mimeType: "video/webm"});
    const [parts, paint] = [[], canvas.getContext("2d")];
    recorder.ondataavailable = ({data}) => parts.push(data);
    recorder.start(50);
    while (new Blob(parts).size < 1000) {
        paint.fillStyle = `hsl(${performance.now() % 360} 90% 50%)`;
        paint.fillRect(0, 0, 48, 32);
        await new Promise((done) => setTimeout(done, 20));
    }
    await new Promise((done) => { recorder.onstop = done; recorder.stop(); });
    return [...new Uint8Array(await new Blob(parts).arrayBuffer())];
}"""


@pytest.fixture(scope="module")
def runs(served, browser, tmp_path_factory):
    film, page = tmp_path_factory.mktemp("film") / "film.webm", browser.new_page()
    film.write_bytes(bytes(page.evaluate(RECORD_A_FILM)))
    page.close()
    assert warnings(Scripts(served).start([sys.executable, logs_media.__file__, film])) == []
    return ["media-a", "media-b"]


def pick(page, label, option):
    page.get_by_role("combobox", name=label).click()
    page.keyboard.type(option)
    page.get_by_role("option", name=option, exact=True).click()


def kind(page, name):
    page.get_by_role("navigation", name="Kinds of media").get_by_role("link", name=name).click()


def downloaded(page, name):
    with page.expect_download() as started:
        page.get_by_role("link", name=name).first.click()
    return started.value.suggested_filename, started.value.path().read_text("utf-8-sig")


def test_completions_are_read_searched_sorted_and_downloaded_by_step(tab, runs):
    page = tab.open("media", run=runs)
    first, second = page.locator(".logged").all()
    rewards, completions = first.locator("td:nth-child(4)"), first.locator("td:nth-child(3)")
    expect(rewards).to_have_text([f"{reward(20, row):g}" for row in range(50)])
    expect(second.locator("td:nth-child(3)").nth(2)).to_have_text("media-b says 22.")
    expect(completions.nth(1)).to_have_text(f"={HOSTILE}")
    expect(first.locator(".message").first).to_have_text("userWhat is 0 + 20?")
    expect(first.locator("img")).to_have_js_property("naturalWidth", 8)
    expect(first.locator("audio")).to_have_js_property("duration", 0.5)
    assert page.locator('[href*="invalid/"], [src*="invalid/"]').count() == 0

    page.get_by_role("link", name="Earlier").click()
    expect(completions.nth(2)).to_have_text("media-a says 12.")
    name, text = downloaded(page, "Download CSV")
    rows = list(csv.DictReader(io.StringIO(text)))
    assert name == "media-a-completions-step-10.csv"
    assert [float(row["reward"]) for row in rows] == [reward(10, row) for row in range(60)]
    assert [row["completion"] for row in rows[:2]] == [LONG, f"'={HOSTILE}"]

    first.get_by_title("Open this row").first.click()
    expect(page.locator(".record dd").nth(2)).to_have_text(LONG)
    page.get_by_role("link", name="Back to the table").first.click()
    first.get_by_role("link", name="reward").click()
    first.get_by_role("link", name="reward ↑").click()
    ranked = [f"{one:g}" for one in sorted((reward(10, row) for row in range(60)), reverse=True)]
    expect(rewards).to_have_text(ranked[:50])
    page.get_by_role("link", name="Next").first.click()
    expect(rewards).to_have_text(ranked[50:])

    page.get_by_text("All steps", exact=True).click()
    page.get_by_placeholder("Search the rows").fill("SAYS 22.")
    page.keyboard.press("Enter")
    expect(first.locator("td:first-child")).to_have_text(["20 · 2", "10 · 12", "0 · 22"])


def test_clips_play_figures_are_drawn_and_nothing_logged_is_markup(tab, runs):
    page = tab.open("media", run=runs[0], media="tone", at=10)
    expect(page.locator("audio")).to_have_js_property("duration", 1.5)
    expect(page.locator("figcaption")).to_have_text(HOSTILE)
    page.get_by_role("link", name="Later").click()
    expect(page.locator("audio")).to_have_js_property("duration", 2)

    kind(page, "Video")
    expect(page.locator("video")).to_have_js_property("videoWidth", 48)
    animation, seen = page.locator("figure.video img"), set()
    expect(animation).to_have_js_property("naturalWidth", 24)

    def has_moved():
        seen.add(PIL.Image.open(io.BytesIO(animation.screenshot())).getpixel((50, 50))[0])
        return len(seen) > 1

    eventually(has_moved)
    assert seen <= {0, 80, 160, 240}

    kind(page, "Figures")
    expect(page.get_by_text("Not drawn: layout images, maps.")).to_be_visible()
    expect(page.locator(".chart .gtitle", has_text="link")).to_have_text(HOSTILE)
    expect(page.locator(".chart .textpoint").first).to_contain_text("<a href=")
    matrix, points, _ = tab.drawn().locator(".chart").all()
    assert matrix.evaluate("(chart) => chart.data[0].z") == [[1, 0], [1, 1]]
    drawn = "(chart) => chart._fullData.map(({name, y}) => [name, [...y]])"
    assert points.evaluate(drawn) == [["a", [20, 5]], ["b", [6]]]
    assert page.locator('.chart .main-svg a, .chart image[href*="invalid"]').count() == 0

    kind(page, "Text")
    expect(page.locator(".tracker pre")).to_have_text(HOSTILE)
    kind(page, "Files")
    assert downloaded(page, "sumé.html") == ("_b_ré sumé.html", HOSTILE)
    link = page.get_by_role("link", name="sumé.html").evaluate("(link) => link.href")
    with pytest.raises(urllib.error.HTTPError, match="404"):
        urllib.request.urlopen(link.replace("/download/", "/download/x"))


def test_media_follow_the_rank_and_keep_their_step(tab, served):
    run = WrittenRun(served, "ranked", ranks=3).step()
    for step in (1, 2):
        for rank, log in enumerate(run.ranks):
            bins = {"edges": [step, step + 1], "counts": [10 * step + rank]}
            log.write(MediaEvent(step=step, key="bins", kind="histogram", **bins))
            log.write(MediaEvent(step=step, key="said", kind="text", text=f"{rank} at {step}"))
        for index in range(12):
            (event,) = Image([[index]]).events(f"samples.{index}", step, run.folder.path)
            run.ranks[0].write(event)
    run.end()
    page = tab.open("media", run=run.id, media="bins", at=1)
    bars = "(chart) => chart.data.map((bars) => [bars.name, bars.y[0]])"
    now, over_steps = page.locator(".chart").all()
    assert now.evaluate(bars) == [[f"rank {n}", 10 + n] for n in range(3)]
    lower_half = (
        "({data: [{z}]}) => [0, 1].map((x) => z.slice(0, 30).reduce((s, y) => s + y[x], 0))"
    )
    assert over_steps.evaluate(lower_half) == pytest.approx([1, 0], abs=1e-3)
    kind(page, "Images")
    expect(page.locator("figcaption")).to_have_text([f"rank 0, samples.{n}" for n in range(12)])
    pick(page, "Ranks", "rank 2")
    page.keyboard.press("Escape")
    expect(page.get_by_text("nothing was logged")).to_be_visible()
    kind(page, "Text")
    expect(page.locator(".tracker pre")).to_have_text(["2 at 1"])


def test_the_page_says_what_it_lacks_or_leaves_out(tab, served):
    runs = [WrittenRun(served, f"many-{number}", ranks=1) for number in range(14)]
    for run in runs[1:]:
        run.ranks[0].write(MediaEvent(step=0, key="gone", kind="image", file="../../secret.png"))
    page = tab.open("media", run=[run.end().id for run in runs])
    expect(page.get_by_text("13 of the 14 runs logged this key.")).to_be_visible()
    expect(page.get_by_text("The first 12 of 13 runs are shown.")).to_be_visible()
    expect(page.get_by_text("Its file is missing.")).to_have_count(12)
    tab.go("media", run=runs[0].id)
    expect(page.get_by_text("No media was logged")).to_be_visible()
