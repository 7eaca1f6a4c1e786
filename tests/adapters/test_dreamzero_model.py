"""The DreamZero adapter beyond its actions: inner values, video, other sizes, and other devices."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from testkit import dreamzero
from testkit.dreamzero import CAMERAS, VECTORS, Local, assert_matches, observation, random_observation
from testkit.stock_dreamzero import StockDreamZero
from worldsvc.adapters.dreamzero import DreamZeroStateAdapter, prompts
from worldsvc.adapters.dreamzero import observation as pixels
from worldsvc.adapters.dreamzero.sampler import Sampler
from worldsvc.protocol.errors import ServiceError
from worldsvc.slices import finish

INNER = load_file(VECTORS / "intermediates.safetensors")

OTHER_SIZES = {
    "head": {
        "action_horizon": 10,
        "action_dim": 12,
        "max_state_dim": 9,
        "num_frames": 17,  # Fewer than a window reads, so the last two are used again.
        "diffusion_model_cfg": {"dim": 60, "num_heads": 3, "num_layers": 2, "frame_seqlen": 10, "max_chunk_size": 3}
        | {"num_action_per_block": 10, "clip_dim": 24},
        "image_encoder_cfg": {"vision_dim": 24, "vision_heads": 3, "vision_layers": 2},
        "text_encoder_cfg": {"num_layers": 1, "num_buckets": 16},
        "vae_cfg": {"dim": 6},
    },
    "resolution": (30, 44),
    "view": (16, 40),
}
WAN_22 = {
    "head": {
        "target_video_height": 32,
        "target_video_width": 64,
        "diffusion_model_cfg": {"model_type": "ti2v", "in_dim": 48, "out_dim": 48, "frame_seqlen": 2}
        | {"concat_first_frame_latent": False},
        "vae_cfg": {"_target_": "wan_video_vae.WanVideoVAE38", "dim": 8, "dec_dim": 8},
    },
    "view": (32, 64),
}


@pytest.fixture
def local():
    return Local()


def test_the_session_holds_the_authors_condition_and_keys(local):
    for index in range(4):
        local.infer(observation(index))
    session = local.manager.get_or_create_session("a")
    torch.testing.assert_close(session.get("condition")[0], INNER["00/y"][4:], rtol=0, atol=1e-4)
    newest = torch.stack([torch.cat(cache[-2:], dim=3)[-1, :, 0] for cache in session.get("kv_cache")])
    torch.testing.assert_close(newest, INNER["03/commit_kv_last_layer"], rtol=0, atol=2e-4)


def test_video_is_decoded_only_on_request_and_changes_no_action(local):
    lengths = []
    for index, wanted in enumerate([True, True, False, True, True]):
        outputs = local.infer(observation(index) | {"return_frames": wanted})
        assert_matches(outputs["actions"], index)
        assert bool(local.manager.get_or_create_session("a").get("vae_decoder_cache")) == wanted
        lengths.append(len(outputs.get("frames", ())))
        if index == 0:
            expected = (INNER["00/decoded_video"].float().permute(1, 2, 3, 0) + 1) * 127.5
            assert np.abs(outputs["frames"] - expected.numpy()).max() <= 0.5 + 2e-3 * 127.5
    assert lengths == [9, 8, 0, 8, 9]


def test_streaming_encodes_every_frame_that_is_pushed():
    local = Local(history="streaming")
    rng = np.random.default_rng(0)
    calls = [random_observation(rng, (20, 32), frames) for frames in (1, 4, 3, 9, 2, 6)]
    for call in calls:
        local.infer(call)
    config = local.adapter._config
    views = {
        camera: pixels.prepare_views(np.concatenate([each[camera] for each in calls]), config) for camera in CAMERAS
    }
    video = pixels.as_video(pixels.stitch(views, config), config, torch.device("cpu"), torch.float32)
    whole, _ = finish(local.model.networks.vae.encode(video))
    view = DreamZeroStateAdapter("a", local.manager)
    assert torch.equal(view.vae_encoder_out, whole[:, :, -2:])
    assert len(view.vae_enc_feat_map) == 24


def test_a_camera_may_be_left_out_once_it_has_been_sent(local):
    for name in "ab":
        local.infer(observation(0), name)
    without = {key: value for key, value in observation(1).items() if key != CAMERAS[2]}
    repeated = without | {CAMERAS[2]: observation(0)[CAMERAS[2]]}
    np.testing.assert_array_equal(local.infer(without, "a")["actions"], local.infer(repeated, "b")["actions"])


@pytest.mark.slow
@pytest.mark.parametrize("changes", [OTHER_SIZES, WAN_22], ids=["other sizes", "Wan2.2"])
def test_other_checkpoints_equal_the_stock_modules(tmp_path, changes):
    folder = dreamzero.write_random_weights(dreamzero.configure(tmp_path / "model", **changes))
    ours = Local(folder)
    stock = StockDreamZero(folder)
    rng = np.random.default_rng(0)
    resolution = ours.adapter.describe().robot_metadata["image_resolution"]
    assert tuple(resolution) == changes.get("resolution", (32, 64))
    for _ in range(5):
        fields = random_observation(rng, resolution)
        np.testing.assert_allclose(
            ours.infer(fields)["actions"], stock.infer(fields), rtol=0, atol=5e-5, equal_nan=False
        )


def test_the_5b_variant_takes_frames_of_any_size(tmp_path):
    ours = Local(dreamzero.write_random_weights(dreamzero.configure(tmp_path / "model", **WAN_22)))
    small = random_observation(np.random.default_rng(0), (32, 64))
    large = small | {camera: small[camera].repeat(2, axis=1).repeat(2, axis=2) for camera in CAMERAS}
    np.testing.assert_array_equal(ours.infer(large, "a")["actions"], ours.infer(small, "b")["actions"])


@pytest.mark.slow
@pytest.mark.parametrize("keeps_window", [True, False])
def test_the_benchmarks_baselines_match_the_vectors(keeps_window):
    stock = StockDreamZero(dreamzero.CHECKPOINT, keeps_window)
    for index in range(5):
        assert_matches(stock.infer(observation(index)), index)


def test_prompts_are_read_as_the_authors_read_them():
    assert prompts.Wording().positive("['Wipe {it}', 'other']") == prompts.Wording().positive("<COTRAIN>wipe {it}")
    assert prompts.Wording().positive("(" * 5000).endswith("(" * 5000)
    with pytest.raises(ServiceError, match="prompt: <LAPA>"):
        prompts.Wording().positive("<LAPA> wipe")


@pytest.fixture
def stored_noise(monkeypatch):
    """Generators differ between devices and dtypes."""

    def noise(sampler, seed, *shape):
        return INNER["00/noise_video" if len(shape) == 5 else "00/noise_action"][None].to(sampler._device)

    monkeypatch.setattr(Sampler, "noise", noise)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bfloat16_stays_as_near_as_the_authors_own(stored_noise, device):
    local = Local(dtype=torch.bfloat16, device=device)
    for index in range(2):
        outputs = local.infer(observation(index) | {"return_frames": True})
        assert np.abs(outputs["actions"] - dreamzero.ARRAYS[f"{index:02}/actions"]).max() < 0.04
    assert local.manager.get_or_create_session("a").get("kv_cache")[0][0].dtype == torch.bfloat16


@pytest.mark.gpu
def test_float32_on_a_gpu_matches_the_vectors(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    local = Local(device="cuda")
    for index in range(5):
        assert_matches(local.infer(observation(index))["actions"], index)


def test_a_call_reads_nothing_from_the_device_and_puts_no_float64_on_it(stored_noise, monkeypatch):
    """The meta device holds no values, so any read raises, and so does mixing in a tensor left on the host."""
    local = Local()
    networks = local.model.networks.to("meta", torch.bfloat16)
    decoders = local.adapter._decoders.load_beside(networks, torch.device("meta"), torch.float32)
    local.model = type(local.model)(
        networks, decoders, local.model._tokenize, local.adapter._config, local.adapter._options
    )
    monkeypatch.setattr(pixels, "restore_actions", lambda sample, *_: sample)
    dtypes = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.is_meta:
                dtypes.add(result.dtype)
            return result

    with Recorder():
        for index in range(2):
            assert local.infer(observation(index))["actions"].is_meta
    assert torch.bfloat16 in dtypes and not dtypes & {torch.float64, torch.complex128}
