"""Scheduling, workers and the adapter interface. Internal."""
