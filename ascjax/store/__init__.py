"""The cache of decoded audio, and the sketches that find copies in it."""
