"""PyTorch peers and the side-by-side comparison. Not part of the installed package."""
