"""Wan 2.1 and 2.2 in diffusers' layout, for one-shot video on our own core."""
