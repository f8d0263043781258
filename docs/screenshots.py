"""Makes the images of the README and the docs, from real runs. Needs the dev extra and Chromium.

python docs/screenshots.py
"""

import io
import os
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
TRACKER = [sys.executable, "-m", "tracker"]
JOBS = (
    [sys.executable, str(ROOT / "docs" / "screenshot_runs.py")],
    [*TRACKER, "demo", "drift"],
    [*TRACKER, "demo", "overflow-hang"],
)
_CARD = ".chart-card"


@dataclass(frozen=True)
class Shot:
    page: str
    params: dict[str, object]
    scheme: str
    last: str = _CARD  # selects what the image ends with
    width: int = 1200


_SWEEP: dict[str, object] = {"match": "name!=damaged project=digits", "group": "config.lr"}
SHOTS = {
    "drift": Shot("ranks", {"run": "drifting"}, "light"),
    "hang": Shot("hang", {"run": "overflow-hang"}, "dark", ".stack"),
    "model": Shot("model", {"run": "damaged"}, "dark"),
    "groups": Shot("metrics", _SWEEP | {"find": "eval"}, "light", f"{_CARD}:has(.scatterlayer *)"),
    "phone": Shot("run", {"run": "drifting"}, "dark", ".finding", width=390),
}
# No image names the machine that made it.
_ANONYMISE = r"""([host, root]) => {
    const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    const word = new RegExp(`\\b${host}\\b`, "g");
    while (texts.nextNode()) {
        const text = texts.currentNode;
        text.data = text.data.replaceAll(`${root}/`, "").replace(word, "host");
    }
}"""
_BOTTOM = "(all) => Math.max(...all.map((one) => one.getBoundingClientRect().bottom))"


def photograph(env: dict[str, str]) -> None:
    sys.path.insert(0, str(ROOT))
    from tests.support.browser import Tab, chromium, serving

    with serving([*TRACKER, "dashboard", "--port", "0"], env=env) as address, chromium() as browser:
        for name, shot in SHOTS.items():
            size = {"width": shot.width, "height": 1600}
            with Tab(browser, address, viewport=size, color_scheme=shot.scheme) as tab:
                page = tab.open(shot.page, **shot.params)
                page.evaluate(_ANONYMISE, [socket.gethostname(), str(ROOT)])
                height = page.locator(shot.last).evaluate_all(_BOTTOM) + 12
                png = page.screenshot(clip={"x": 0, "y": 0} | size | {"height": height})
            image = Image.open(io.BytesIO(png)).convert("RGB")
            small = image.quantize(256, Image.Quantize.FASTOCTREE)
            small.save(ROOT / "docs" / "images" / f"{name}.png", optimize=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as data:
        env = os.environ | {"TRACKER_DIR": data}
        for job in JOBS:
            subprocess.run(job, env=env, cwd=ROOT, check=True)
        photograph(env)


if __name__ == "__main__":
    main()
