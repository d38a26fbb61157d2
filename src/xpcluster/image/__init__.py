"""Reading, segmenting and writing images."""
