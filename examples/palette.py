"""Extract the palette of a photograph: python examples/palette.py [PHOTO]"""

import sys
from pathlib import Path

import xpcluster as xc

path = sys.argv[1] if sys.argv[1:] else Path(__file__).parent / "data" / "dandelion.jpg"

segmentation = xc.segment(path, 8, space="oklab")
xc.plot.segmentation(segmentation).savefig("palette.jpg")
