"""LingBot-World: a picture goes on as video, described by a prompt and steered by a moving camera."""
