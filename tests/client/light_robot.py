"""A robot's program, for an environment that has only the light client. Its simulator is the test, over a pipe."""

import asyncio
import json
import sys
import time
from pathlib import Path

import numpy as np

from worldsvc.client import AsyncClient, Client, Controller, ServiceError

URL, FOLDER = sys.argv[1], Path(sys.argv[2])
HZ = 15
STILL = np.zeros((4, 2))


def raised(kind, call, *arguments, **keywords):
    try:
        call(*arguments, **keywords)
    except kind as error:
        return error
    raise AssertionError(f"{call} raised nothing")


async def step_and_close(session_id):
    client = await AsyncClient(URL).connect()
    chunk = await (await client.attach(session_id)).step(actions=STILL)
    await client.close()
    return chunk


with Client(URL) as client:
    with client.open("policy") as session, Controller(session, hz=HZ) as robot:
        while seen := json.loads(input()):
            image = np.array(seen["image"], np.uint8)
            print(json.dumps(robot.act(image=image, state=seen["state"], prompt=seen["prompt"]).tolist()), flush=True)
            time.sleep(1 / HZ)

    session = client.open("play", image=image)
    assert session.step(actions=STILL).frames.shape == (4, 64, 64, 3)
    assert session.rollout(actions=np.zeros((2, 3, 4, 2)))["frames"].shape == (2, 3, 4, 64, 64, 3)
    assert asyncio.run(step_and_close(session.id)).index == 1
    assert [each["id"] for each in client.sessions()] == [session.id]
    session.export(FOLDER / "exported")
    assert client.import_session(FOLDER / "exported").step(actions=STILL).index == 2
    assert f"{raised(ServiceError, session.step, actions=[0]).code}" == "bad_input"
    with session.stream(timeout=1) as stream:
        assert "the next chunk" in str(raised(TimeoutError, next, stream))

    assert "pip install pillow" in str(raised(ImportError, client.open, format="jpeg", image=image))
    assert "pip install av" in str(raised(ImportError, client.record, FOLDER / "recording", image=image))
    assert len(client.sessions()) == 2
