"""Image file formats: decoding, windowed reads and TIFF encoding."""
