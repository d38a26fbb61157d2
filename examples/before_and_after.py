"""Create the README's figure: a photograph next to its six-color segmentation."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

import xpcluster as xc

photo = xc.read_image(Path(__file__).parent / "data" / "dandelion.jpg")
rendered = xc.segment(photo, 6).render()

side_by_side = Image.fromarray(np.hstack([photo.pixels, rendered]))
side_by_side.thumbnail((1400, 1400))
side_by_side.save(sys.argv[1] if len(sys.argv) > 1 else "before-and-after.jpg", quality=85)
