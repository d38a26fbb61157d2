"""Find the nuclei in a stained slide: select the blue stain by hue, then split it by lightness."""

from matplotlib import pyplot
from skimage.data import immunohistochemistry

import xpcluster as xc

slide = immunohistochemistry()

stains = xc.segment(slide, 3, space="ab")
blue_label = stains.centers[:, 1].argmin()  # b* runs from blue to yellow.
by_lightness = xc.segment(slide, 2, space="lightness", mask=stains.mask(blue_label), min_size=20)
nuclei = by_lightness.mask(0)

figure, axes = pyplot.subplots(1, 3, figsize=(10, 3.6), layout="constrained")
images = {"Slide": slide, "Stains": stains.render(), "Nuclei": slide * nuclei[..., None]}
for ax, (title, image) in zip(axes, images.items(), strict=True):
    ax.imshow(image)
    ax.set_title(title)
    ax.set_axis_off()
figure.savefig("nuclei.jpg")
