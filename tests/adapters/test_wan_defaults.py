"""Each release has its authors' defaults."""

import json

import pytest

from testkit.tiny_wan import save_pipeline
from worldsvc.adapters.pipelines.families import distilled_defaults
from worldsvc.protocol.videos import VideoParameters, resolve
from worldsvc.repository import Repository
from worldsvc.worker.models.discovery import find_adapters

LARGE = {"num_attention_heads": 40, "num_layers": 40}
I2V = LARGE | {"in_channels": 36}
CLIP = {"image_dim": 1280, "added_kv_proj_dim": 5120}
VAE_22 = {"z_dim": 48, "latents_mean": [0] * 48, "latents_std": [1] * 48, "is_residual": True, "patch_size": 2}


def configs_only(folder, transformer, shift=3.0, vae=None, **index):
    scheduler = {
        "_class_name": "UniPCMultistepScheduler",
        "prediction_type": "flow_prediction",
        "use_flow_sigmas": True,
    }
    files = {
        "model_index.json": {"_class_name": "WanPipeline", **index},
        "scheduler/scheduler_config.json": scheduler | {"flow_shift": shift},
        "vae/config.json": vae or {},
        **{f"{name}/config.json": transformer for name in ("transformer", "transformer_2")},
        **{f"{name}/config.json": {} for name in ("text_encoder", "image_encoder")},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def request(folder, image_size=None, **parameters):
    model = find_adapters([str(folder)], {})[0].describe()
    return resolve(VideoParameters(prompt="a cat", **parameters), model.name, model.video, model.fps, image_size)


def summary(made):
    keys = ("num_inference_steps", "guidance_scale", "guidance_scale_2", "flow_shift")
    return f"{made.width}x{made.height}", made.frames, *map(made.sampling.get, keys)


TWO = {"transformer_2": ["diffusers", "WanTransformer3DModel"], "boundary_ratio": 0.9}
SIZES_5B = {"num_attention_heads": 24, "num_layers": 30, "in_channels": 48, "out_channels": 48}


@pytest.mark.parametrize(
    ("transformer", "others", "expected"),
    [
        ({"num_attention_heads": 12, "num_layers": 30}, {}, ("832x480", 81, 50, 5, None, 5)),
        (I2V | CLIP, {}, ("832x480", 81, 40, 5, None, 3)),
        (I2V | CLIP, {"shift": 5.0}, ("1280x720", 81, 40, 5, None, 5)),
        (SIZES_5B, {"shift": 5.0, "vae": VAE_22, "expand_timesteps": True}, ("1280x704", 121, 50, 5, None, 5)),
        (LARGE, TWO, ("832x480", 81, 40, 4, 3, 12)),
        (LARGE, TWO | {"shift": 7.0}, ("832x480", 81, 40, 4, 3, 7)),
        (I2V, TWO, ("832x480", 81, 40, 3.5, 3.5, 5)),
    ],
    ids=["T2V-1.3B", "I2V-480P", "I2V-720P", "TI2V-5B", "T2V-A14B", "a fine-tune with its own shift", "I2V-A14B"],
)
def test_a_release_is_known_by_its_sizes(tmp_path, transformer, others, expected):
    made = request(configs_only(tmp_path / "model", transformer, **others))
    assert summary(made) == expected
    assert made.sampling["negative_prompt"].startswith("色调艳丽")


def test_a_release_is_known_by_its_name_and_given_values_are_kept(tmp_path):
    folder = tmp_path / "Wan2.2-T2V-A14B-Diffusers"
    save_pipeline("a14b", folder)
    assert summary(request(folder)) == ("832x480", 81, 40, 4, 3, 12)
    given = request(folder, size="64x32", num_inference_steps=7, guidance_scale=6, flow_shift=3, negative_prompt="")
    assert (*summary(given), given.sampling["negative_prompt"]) == ("64x32", 81, 7, 6, None, 3, "")
    assert summary(request(folder, guidance_scale_2=2))[3:5] == (4, 2)
    assert summary(request(folder.rename(tmp_path / "other"))) == ("832x480", 81, 50, 5, None, 3)


@pytest.mark.parametrize(
    ("image_size", "parameters", "expected"),
    [
        ((600, 800), {}, "544x720"),
        ((1664, 960), {}, "832x480"),
        ((100, 100), {}, "624x624"),
        ((30000, 3), {}, "4096x16"),
        ((600, 800), {"size": "832x480"}, "832x480"),
    ],
)
def test_without_a_size_a_video_has_its_start_images_shape(tmp_path, image_size, parameters, expected):
    assert summary(request(configs_only(tmp_path / "model", I2V | CLIP), image_size, **parameters))[0] == expected


def test_z_image_turbo_takes_eight_steps(tmp_path):
    turbo = Repository(tmp_path, "Tongyi-MAI/Z-Image-Turbo")
    assert distilled_defaults(turbo, {"_class_name": "ZImagePipeline"})["num_inference_steps"] == 8
