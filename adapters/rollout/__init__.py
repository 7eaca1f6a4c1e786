"""What the Self-Forcing family, Matrix-Game and LingBot-World share: endless video, a chunk at a time."""
