"""Wan 2.1 and 2.2, for one-shot video on our own core."""
