"""Robots and streams against the clock."""
