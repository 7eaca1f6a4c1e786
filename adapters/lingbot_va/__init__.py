"""LingBot-VA: Wan 2.2 imagines the next frames, and then denoises the actions that lead to them."""
