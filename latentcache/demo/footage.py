"""The demo's video: a pan over hills, written as a phone held upright writes it."""

from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from latentcache.demo.pictures import landscape
from latentcache.sizes import Size

SIZE, RATE, SECONDS = Size(360, 480), 30, 3


def write_video(path: Path) -> None:
    """Its frames lie on their side, with a tag that says so. Each shows its own time."""
    width, height = SIZE
    scene, font = landscape(2 * width, height, np.random.default_rng(1)), ImageFont.load_default(width // 5)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", RATE, {"b": "4M", "threads": "1"})
        stream.width, stream.height = height, width
        stream.set_display_rotation(-90)
        for number in range(RATE * SECONDS):
            left = number * width // (RATE * SECONDS)
            frame = scene.crop((left, 0, left + width, height))
            ImageDraw.Draw(frame).text((width / 2, height * 0.85), f"{number / RATE:.2f} s", "white", font, anchor="mm")
            container.mux(stream.encode(av.VideoFrame.from_image(frame.transpose(Image.Transpose.ROTATE_90))))
        container.mux(stream.encode())
