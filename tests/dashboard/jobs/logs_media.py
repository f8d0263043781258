"""Logs one of each kind of media, with text that would be markup, a link or a formula."""

import sys
from pathlib import Path

import numpy as np
import plotly.express as px
import plotly.graph_objects as go

import tracker as wandb

HOSTILE = '<a href="http://example.invalid/">link</a><img src="http://example.invalid/x.png">'
LONG = "".join(f"Step {n}: carry the one, and add {n} to what is left.\n" for n in range(200))
STEPS = (0, 10, 20)


def reward(step: int, row: int) -> float:
    return (row * 7 % 60 + step) / 100


def log(name: str, film: Path | None) -> None:
    run = wandb.init(id=name, name=name)
    for step in STEPS:
        table = wandb.Table(["prompt", "completion", "reward", HOSTILE])
        for row in range(60):
            chat = [{"role": "user", "content": f"What is {row} + {step}?"}]
            table.add_data(chat, f"{name} says {row + step}.", reward(step, row), None)
        table.data[0][1::2] = LONG, wandb.Image(np.eye(8), caption=HOSTILE)
        table.data[1][1::2] = f"={HOSTILE}", wandb.Audio([0.0] * 4000, 8000)
        frames = np.arange(4, dtype=np.uint8).reshape(4, 1, 1, 1) * np.full(
            (3, 16, 24), 80, np.uint8
        )
        run.log(
            {
                "completions": table,
                "tone": wandb.Audio(np.sin(np.arange(8000 + 400 * step) / 3), 8000, HOSTILE),
                "rollout": wandb.Video(frames, fps=10),
                "points": px.scatter(x=[1, 2, 3], y=[step, 5, 6], color=["a", "a", "b"]),
                "weights": wandb.Histogram(np.random.default_rng(0).normal(step / 10, 1, 999)),
                "page": wandb.Html(HOSTILE),
            },
            step=step,
        )
    figure = go.Figure(layout={"title": HOSTILE, "geo": {"scope": "usa"}})
    figure.add_scatter(y=[1, 2], name=HOSTILE, mode="lines+text", text=["<", "<"])
    figure.update_traces(texttemplate='%{text}a href="http://example.invalid/">joined%{text}/a>')
    figure.add_scattergeo(lon=[0], lat=[0]).add_scattermap(lon=[0], lat=[0])
    figure.add_image(source="http://example.invalid/x.png").add_annotation(text=HOSTILE)
    figure.add_layout_image(source="http://example.invalid/x.png", sizex=1, sizey=1)
    matrix = wandb.plot.confusion_matrix(y_true=[0, 1, 1], preds=[0, 1, 0], class_names=["a", "b"])
    run.log({"unsafe": figure, "matrix": matrix} | ({"film": wandb.Video(film)} if film else {}))
    Path(run.dir, "<b>ré sumé.html").write_text(HOSTILE)
    run.finish()


if __name__ == "__main__":
    log("media-a", Path(sys.argv[1]))
    log("media-b", None)
