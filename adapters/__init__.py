"""One subpackage for each model family."""
