"""The texts that DreamZero was trained with. They are model inputs, and must stay exactly as they are."""

import ast
import contextlib
import re
import warnings
from dataclasses import dataclass

from worldsvc.sdk import bad_input

PLACEHOLDER = "{prompt}"
DROID_ID = 17

_DROID = (
    "A multi-view video shows that a robot {prompt} The video is split into three views: The top view shows the camera "
    "view from the robot's wrist, the bottom-left view shows the camera view from the left exterior camera, and the "
    "bottom-right view shows the camera view from the right exterior camera. During training, one of the two bottom "
    "exterior views may be a black screen (dropped view). The robot {prompt}"
)
_HEAD_AND_HANDS = (
    "A multi-view video shows that a robot {prompt} The video is split into four views: The top-left view shows the "
    "camera view from the robot's head, the top-right view shows the camera view from the right hand, the bottom-left "
    "view shows the camera view from the left hand, and the bottom-right view is a black screen (inactive view). "
    "The robot {prompt}"
)
_YAM = (
    "A multi-view video shows that a robot {prompt} The video is split into four views: The top-left view shows the "
    "top camera, the top-right view shows the right camera, the bottom-left view shows the left camera, and the "
    "bottom-right view is a black screen. The robot {prompt}"
)
_HUMAN = "A single view video shows that a human {prompt}"

# By the robot's number in `embodiment_tag_mapping`.
TEMPLATES: dict[int | None, str] = {
    DROID_ID: _DROID,
    22: _HEAD_AND_HANDS,
    26: _HEAD_AND_HANDS,
    32: _YAM,
    24: _HUMAN,
    27: _HUMAN,
}
NEGATIVE = (
    "Vibrant colors, overexposed, static, blurry details, text, subtitles, style, artwork, painting, image, still, "
    "grayscale, dull, worst quality, low quality, JPEG artifacts, ugly, mutilated, extra fingers, bad hands, bad "
    "face, deformed, disfigured, mutated limbs, fused fingers, stagnant image, cluttered background, three legs, many "
    "people in the background, walking backwards."
)


@dataclass(frozen=True)
class Wording:
    """How a robot's task becomes the model's prompt."""

    template: str = _DROID
    default_task: str = ""
    always_uses_default: bool = False
    drops_punctuation: bool = False

    def positive(self, task: str) -> str:
        if self.always_uses_default:
            task = self.default_task
        for tag in ("<LAPA>", "<DREAM>"):
            if tag in task:
                raise bad_input("prompt", f"{tag} marks a kind of training data, and cannot be part of a task")
        task = task.replace("<COTRAIN>", "")
        if self.drops_punctuation:
            task = re.sub(r"[^\w\s]", "", task)
        return self.template.replace(PLACEHOLDER, _unquoted(task).lower())


def _unquoted(task: str) -> str:
    """Training data held tasks such as `['wipe the table']`, so the authors read a Python literal as its value."""
    unreadable = (ValueError, TypeError, SyntaxError, IndexError, OverflowError, MemoryError, RecursionError)
    with contextlib.suppress(*unreadable), warnings.catch_warnings(action="ignore"):
        value = ast.literal_eval(task)
        return str(value[0] if isinstance(value, list | tuple) else value).encode().decode()
    return task
