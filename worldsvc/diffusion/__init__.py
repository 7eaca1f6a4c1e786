"""The diffusion core that every model family shares. Internal."""
