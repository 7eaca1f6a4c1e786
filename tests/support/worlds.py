"""Playing the models that make endless video."""

import numpy as np

from tests.support.videos import photo

PICTURE = np.asarray(photo(48, 32))


def play(client, model, steps, **start):
    with client.open(model=model, seed=1, **start) as session:
        return np.concatenate([session.step(**inputs).frames for inputs in steps])


def equal(*videos):
    return all(np.array_equal(videos[0], other) for other in videos)
