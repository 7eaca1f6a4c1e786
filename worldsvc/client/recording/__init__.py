"""An episode as a folder: a table with a row for each request, lossless videos, and a file for each large value."""

TABLE = "episode.jsonl"
FRAMES = "frames.mp4"
INPUT = "input."  # How the table's columns for inputs begin.
OUTPUT = "output."
