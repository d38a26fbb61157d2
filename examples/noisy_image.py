"""Plot the fuzzy memberships of a noisy image, and the effect of smoothing them."""

import numpy as np
from matplotlib import pyplot
from skimage.data import camera

import xpcluster as xc

clean = camera()
noisy = np.random.default_rng(0).normal(clean, 25).clip(0, 255).round().astype(np.uint8)

reference = xc.segment(clean, 3, method="fuzzy")
unsmoothed = xc.segment(noisy, 3, method="fuzzy")
smoothed = xc.segment(noisy, 3, method="fuzzy", smooth=5)


def compute_error_rate(segmentation):
    return (segmentation.labels != reference.labels).mean()


images = {
    "Noisy": noisy,
    f"{compute_error_rate(unsmoothed):.1%} of labels differ": unsmoothed.render(),
    f"smooth=5: {compute_error_rate(smoothed):.1%} differ": smoothed.render(),
    **{f"Membership {i}": 255 * smoothed.memberships()[..., i] for i in range(3)},
}
figure, axes = pyplot.subplots(2, 3, figsize=(8, 5.8), layout="constrained")
for ax, (title, image) in zip(axes.flat, images.items(), strict=True):
    ax.imshow(image, cmap="gray", vmin=0, vmax=255)
    ax.set_title(title)
    ax.set_axis_off()
figure.savefig("noisy_image.jpg")
