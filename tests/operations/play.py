"""What a session of the built-in model needs."""

import numpy as np

PLAY = {"mode": "play", "image": np.zeros((64, 64, 3), np.uint8), "seed": 0}
MOVES = np.ones((4, 2), np.float32)
