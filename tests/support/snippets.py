"""Running a snippet of the docs against the test servers."""

from tests.support.videos import photo
from worldsvc.adapters.tabletop import TabletopEnv

# For each released model that the docs name: the fixture that serves a tiny one, and its name there.
STAND_INS = {
    "gdhe17/Self-Forcing": ("worlds", "self_forcing"),
    "Skywork/Matrix-Game-2.0": ("worlds", "universal"),
    "robbyant/lingbot-world-v2-1.3b-causal-fast": ("worlds", "lingbot"),
    "black-forest-labs/FLUX.2-klein-4B": ("studio", "klein"),
}


def run_snippet(code, request):
    """It raises what the snippet raises. `request` is pytest's, which starts only the server that is needed."""
    fixture = "server"
    for released, (serving_fixture, name) in STAND_INS.items():
        if released in code:
            fixture = serving_fixture
            code = code.replace(released, name)
    server = request.getfixturevalue(fixture)
    request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
    photo().save("street.jpg")
    exec(code.replace("8000", str(server.port)), {"observation": TabletopEnv().reset(seed=0)[0]})
    for job in server.http.get("/v1/videos").json()["data"]:
        assert server.http.delete(f"/v1/videos/{job['id']}").is_success
