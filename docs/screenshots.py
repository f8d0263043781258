"""Makes the README's images from two of the demo's scenarios. Needs the dev extra and Chromium.

python docs/screenshots.py
"""

import io
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
TRACKER = [sys.executable, "-m", "tracker"]
# By image: the scenario, the page and its run, the colour scheme, and the last thing shown.
SHOTS = {
    "drift": ("drift", "ranks", "drifting", "light", ".chart"),
    "hang": ("overflow-hang", "hang", "overflow-hang", "dark", ".stack"),
}
_RENAME_HOST = r"""(host) => {
    const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    const word = new RegExp(`\\b${host}\\b`, "g");
    while (texts.nextNode()) texts.currentNode.data = texts.currentNode.data.replace(word, "host");
}"""
_BOTTOM = "(all) => Math.max(...all.map((one) => one.getBoundingClientRect().bottom))"


def photograph(env: dict[str, str]) -> None:
    sys.path.insert(0, str(ROOT))
    from tests.support.browser import Tab, chromium, serving

    folder = ROOT / "docs" / "images"
    folder.mkdir(exist_ok=True)
    size = {"width": 1200, "height": 1600}
    with serving([*TRACKER, "dashboard", "--port", "0"], env=env) as address, chromium() as browser:
        for name, (_, path, run, scheme, last) in SHOTS.items():
            with Tab(browser, address, viewport=size, color_scheme=scheme) as tab:
                page = tab.open(path, run=run)
                page.evaluate(_RENAME_HOST, socket.gethostname())
                height = page.locator(last).evaluate_all(_BOTTOM) + 12
                png = page.screenshot(clip={"x": 0, "y": 0} | size | {"height": height})
            image = (
                Image.open(io.BytesIO(png)).convert("RGB").quantize(256, Image.Quantize.FASTOCTREE)
            )
            image.save(folder / f"{name}.png", optimize=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as data:
        env = os.environ | {"TRACKER_DIR": data}
        for scenario, *_ in SHOTS.values():
            subprocess.run([*TRACKER, "demo", scenario], env=env, cwd=ROOT, check=True)
        photograph(env)


if __name__ == "__main__":
    main()
