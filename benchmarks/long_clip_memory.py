"""Peak memory while a clip is decoded and encoded, for one length and for ten times that."""

import tempfile
import time
from pathlib import Path

import httpx
import psutil

from benchmarks.serving import serving
from benchmarks.tiny_wan import save_pipeline

FRAMES, WIDTH, HEIGHT = 21, 320, 256


def peak_growth(folder: str, frames: int) -> float:
    """How far the server and its worker, together, rise above what they held before the job, in MiB."""
    with serving(f"{folder}/wan") as (url, _), httpx.Client(base_url=url) as http:
        worker = psutil.Process(http.get("/stats").json()["workers"][0]["pid"])

        def resident() -> int:
            return sum(process.memory_info().rss for process in (worker, worker.parent()))

        before = peak = resident()
        request = {"size": f"{WIDTH}x{HEIGHT}", "num_frames": frames, "num_inference_steps": 1, "guidance_scale": 1}
        job = http.post("/v1/videos", json={"prompt": "a cat", **request}).json()
        while job["status"] in ("queued", "in_progress"):
            for _ in range(20):
                peak = max(peak, resident())
                time.sleep(0.005)
            job = http.get(f"/v1/videos/{job['id']}").json()
        if job["status"] != "completed":
            raise SystemExit(job["error"])
        print(f"{frames:4} frames: peak {peak / 2**20:.0f} MiB, which is {(peak - before) / 2**20:.0f} MiB above idle")
        return (peak - before) / 2**20


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_pipeline("t2v", Path(folder, "wan"), heads=1, layers=1, vae_width=16)
        short, long = (peak_growth(folder, frames) for frames in (FRAMES, 10 * FRAMES - 1))
    print(f"{WIDTH}x{HEIGHT}, latents included: {100 * (long / short - 1):+.1f}% above idle")


if __name__ == "__main__":
    main()
