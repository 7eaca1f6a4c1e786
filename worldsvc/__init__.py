"""A server for interactive world models."""
