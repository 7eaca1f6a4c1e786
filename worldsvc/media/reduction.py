"""From the decoder's output to frames on the host."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def to_frames(video: Tensor) -> NDArray[np.uint8]:
    """Video [1, 3, T, H, W] in [-1, 1] as uint8 [T, H, W, 3]. It is reduced before it leaves the device."""
    levels = (video[0].float() / 2 + 0.5).clamp_(0, 1).mul_(255).round_()
    return levels.permute(1, 2, 3, 0).to(torch.uint8, memory_format=torch.contiguous_format).cpu().numpy()
