"""Separate handwritten zeros from ones without using their labels."""

from sklearn.datasets import load_digits

import xpcluster as xc

X, digits = load_digits(n_class=2, return_X_y=True)

fit = xc.kmeans(X[:300], 2)
xc.plot.center_images(fit).savefig("digits_means.png")
xc.plot.member_images(X[:300], fit, count=12).savefig("digits.png")

label_of_ones = fit.labels[digits[:300] == 1][0]
predictions = fit.predict(X[300:]) == label_of_ones
n_correct = (predictions == digits[300:]).sum()
print(f"{n_correct} of {len(predictions)} held-out digits are assigned to the correct cluster")
