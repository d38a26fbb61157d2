"""Writers for rendered images, labels and membership maps."""
