"""One-shot jobs, from the queue to the worker and back into files."""
