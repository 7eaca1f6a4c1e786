"""DreamZero composed from stock diffusers and transformers modules: the benchmark's baseline, and the tests' oracle.

It shares no code with the server but the prompt texts. With `keeps_window` it keeps, as the authors' server does, the
window's conditioning and self-attention keys and values from call to call. Without, nothing is cached: it keeps only
pixels, and each call works out what it needs from them.
"""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanTransformer3DModel
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers, convert_wan_vae_to_diffusers
from diffusers.models.embeddings import get_timestep_embedding
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional
from transformers import AutoTokenizer, CLIPVisionConfig, CLIPVisionModel, UMT5Config, UMT5EncoderModel

from worldsvc.adapters.dreamzero import prompts
from worldsvc.diffusion.vae.config import WAN_22

CAMERAS = [f"observation/{name}" for name in ("exterior_image_0_left", "exterior_image_1_left", "wrist_image_left")]
FIELDS = ("joint_position", "gripper_position")
EVALUATED = (0, 1, 2, 6, 10, 13, 14, 15)

Weights = dict[str, Tensor]
Cache = list[tuple[Tensor, Tensor]]


def under(weights: Weights, prefix: str) -> Weights:
    return {name.removeprefix(prefix): value.float() for name, value in weights.items() if name.startswith(prefix)}


def renamed(weights: Weights, rules: dict[str, str]) -> Weights:
    for pattern, replacement in rules.items():
        weights = {re.sub(pattern, replacement, name): value for name, value in weights.items()}
    return weights


def text_encoder(config: dict[str, Any], weights: Weights) -> UMT5EncoderModel:
    sizes = {"vocab_size": config["vocab"], "d_model": config["dim"], "d_ff": config["dim_ffn"]}
    sizes |= {"d_kv": config["dim_attn"] // config["num_heads"], "num_heads": config["num_heads"]}
    sizes |= {"num_layers": config["num_layers"], "relative_attention_num_buckets": config["num_buckets"]}
    model = UMT5EncoderModel(UMT5Config(**sizes))
    rules = {
        "^token_embedding": "shared",
        r"^norm\.": "encoder.final_layer_norm.",
        "^blocks": "encoder.block",
        "norm1": "layer.0.layer_norm",
        "norm2": "layer.1.layer_norm",
        r"\.attn": ".layer.0.SelfAttention",
        "pos_embedding.embedding": "layer.0.SelfAttention.relative_attention_bias",
        "ffn.gate.0": "layer.1.DenseReluDense.wi_0",
        "ffn.fc1": "layer.1.DenseReluDense.wi_1",
        "ffn.fc2": "layer.1.DenseReluDense.wo",
    }
    model.load_state_dict(renamed(weights, rules) | {"encoder.embed_tokens.weight": weights["token_embedding.weight"]})
    return model.eval()


def image_encoder(config: dict[str, Any], weights: Weights) -> CLIPVisionModel:
    width = config["vision_dim"]
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": config["vision_layers"]}
    model = CLIPVisionModel(
        CLIPVisionConfig(**sizes, num_attention_heads=config["vision_heads"], patch_size=14, hidden_act="gelu")
    )
    weights.pop("head")
    weights["embeddings.class_embedding"] = weights.pop("cls_embedding").flatten()
    weights["embeddings.position_embedding.weight"] = weights.pop("pos_embedding")[0]
    for name in [name for name in weights if "to_qkv" in name]:
        for letter, third in zip("qkv", weights.pop(name).chunk(3), strict=True):
            weights[name.replace("to_qkv", f"{letter}_proj")] = third
    rules = {"^patch": "embeddings.patch", "pre_norm": "pre_layrnorm", "post_norm": "post_layernorm"}
    rules |= {"^transformer": "encoder.layers", r"\.norm": ".layer_norm", "mlp.0": "mlp.fc1", "mlp.2": "mlp.fc2"}
    model.load_state_dict(renamed(weights, rules | {r"attn\.proj": "attn.out_proj", r"\.attn": ".self_attn"}))
    return model.eval()


def vae(config: dict[str, Any], weights: Weights) -> AutoencoderKLWan:
    if not config["_target_"].endswith("38"):
        model = AutoencoderKLWan(base_dim=config["dim"])
        model.load_state_dict(convert_wan_vae_to_diffusers(weights))
        return model.eval()
    sizes = {"z_dim": 48, "is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2}
    statistics = {"latents_mean": WAN_22.latents_mean, "latents_std": WAN_22.latents_std}
    model = AutoencoderKLWan(config["dim"], config["dec_dim"], **sizes, **statistics)
    # diffusers has no converter for the 2.2 layout.
    rules = {"^conv1": "quant_conv", "^conv2": "post_quant_conv", r"coder\.conv1": "coder.conv_in"}
    rules |= {"head.0": "norm_out", "head.2": "conv_out", "shortcut": "conv_shortcut"}
    rules |= {f"residual.{n}": name for n, name in {0: "norm1", 2: "conv1", 3: "norm2", 6: "conv2"}.items()}
    rules |= {f"middle.{n}": f"mid_block.{name}" for n, name in enumerate(("resnets.0", "attentions.0", "resnets.1"))}
    rules |= {r"(down|up)samples\.(\d)\.\w+\.\d\.(resample|time_conv)": r"\1_blocks.\2.\1sampler.\3"}
    model.load_state_dict(renamed(weights, rules | {r"(down|up)samples\.(\d)\.\w+": r"\1_blocks.\2.resnets"}))
    return model.eval()


def transformer(config: dict[str, Any], weights: Weights) -> WanTransformer3DModel:
    sizes = {name: config[name] for name in ("text_dim", "freq_dim", "ffn_dim", "num_layers")}
    sizes |= {"num_attention_heads": config["num_heads"], "attention_head_dim": config["dim"] // config["num_heads"]}
    sizes |= {"in_channels": config["in_dim"], "out_channels": config["out_dim"]}
    model = WanTransformer3DModel(**sizes, image_dim=config["clip_dim"], added_kv_proj_dim=config["dim"])
    wan = {name: value for name, value in weights.items() if not name.startswith(("action_", "state_"))}
    model.load_state_dict(convert_wan_transformer_to_diffusers(wan))
    return model.eval()


def angles(positions: Tensor, width: int) -> Tensor:
    return positions.double()[:, None] * 10000 ** (-torch.arange(0, width, 2).double() / width)


class StockDreamZero:
    """One session."""

    def __init__(self, folder: Path, keeps_window: bool = True) -> None:
        self.keeps_window = keeps_window
        self.config = json.loads((folder / "config.json").read_text())["action_head_cfg"]["config"]
        self.sizes = self.config["diffusion_model_cfg"]
        self.statistics = json.loads((folder / "experiment_cfg/metadata.json").read_text())["oxe_droid"]["statistics"]
        conf = yaml.safe_load((folder / "experiment_cfg/conf.yaml").read_text())
        self.transforms = {k: v for each in conf["transforms"]["oxe_droid"]["transforms"] for k, v in each.items()}
        weights = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
        self.robot = under(weights, "action_head.model.")
        self.dit = transformer(self.sizes, self.robot)
        self.vae = vae(self.config["vae_cfg"], under(weights, "action_head.vae.model."))
        self.umt5 = text_encoder(self.config["text_encoder_cfg"], under(weights, "action_head.text_encoder."))
        visual = under(weights, "action_head.image_encoder.model.visual.")
        self.clip = image_encoder(self.config["image_encoder_cfg"], visual)
        self.tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
        self.reset()

    def reset(self) -> None:
        self.frames: dict[str, list[np.ndarray]] = {camera: [] for camera in CAMERAS}
        self.prompt: str | None = None
        self.window: list[Tensor] = []  # The video that each call of this window saw.

    @torch.no_grad()
    def infer(self, observation: dict[str, Any]) -> np.ndarray:
        for camera, frames in self.frames.items():
            frames.extend(observation[camera].reshape(-1, *observation[camera].shape[-3:]))
        video = self.canvas(1 if self.prompt is None else 4)
        texts = [
            self.encode_text(text) for text in (prompts.Wording().positive(observation["prompt"]), prompts.NEGATIVE)
        ]
        if observation["prompt"] != self.prompt or len(self.window) == self.sizes["max_chunk_size"]:
            self.prompt = observation["prompt"]
            self.window = []
        self.window.append(video)
        for call in range(len(self.window) - 1 if self.keeps_window else 0, len(self.window)):
            observed = self.commit(call, texts)
        position = 2 * len(self.window) - 1

        raw = np.concatenate([observation[f"observation/{field}"] for field in FIELDS]).astype(np.float64)
        low, high = self.bounds("state")
        state = np.pad((2 * (raw - low) / (high - low) - 1).clip(-1, 1), (0, self.config["max_state_dim"] - len(raw)))
        sample = self.denoise(observed, position, texts, torch.tensor(state).float()[None, None])
        low, high = self.bounds("action")
        actions = (sample[0, :, : len(low)].numpy() + 1) / 2 * (high - low) + low
        actions[:, :-1] += raw[:-1]
        return actions.astype(np.float32)

    def commit(self, call: int, texts: list[Tensor]) -> Tensor:
        video = self.window[call]
        if call == 0:
            start = 0
            observed = self.start_window(video[:, :, -1:])
        else:
            start = 2 * call - 1
            observed = self.encode(video[:, :, [0, 0, 0, 1, 1, 2, 2, 3, 3]])[:, :, 1:]
        for branch, text in enumerate(texts):
            self.caches[branch] = self.forward(observed, start, 0, text, self.caches[branch])[2]
        return observed

    def bounds(self, kind: str) -> list[np.ndarray]:
        return [np.concatenate([self.statistics[kind][field][q] for field in FIELDS]) for q in ("q01", "q99")]

    def canvas(self, count: int) -> Tensor:
        views = []
        for frames in self.frames.values():
            pixels = torch.tensor(np.stack(([frames[0]] * count + frames)[-count:])).permute(0, 3, 1, 2) / 255
            rows, columns = (int(side * self.transforms["scale"]) for side in pixels.shape[2:])
            top = round((pixels.shape[2] - rows) / 2)
            left = round((pixels.shape[3] - columns) / 2)
            size = self.transforms["height"], self.transforms["width"]
            crop = pixels[..., top : top + rows, left : left + columns]
            views.append((functional.interpolate(crop, size, mode="bilinear", antialias=True) * 255).byte())
        canvas = (torch.cat([views[2].repeat_interleave(2, 3), torch.cat(views[:2], 3)], 2) / 255 - 0.5) / 0.5
        if height := self.config.get("target_video_height"):
            canvas = functional.interpolate(canvas, (height, self.config["target_video_width"]), mode="bilinear")
        return canvas.transpose(0, 1)[None]

    def encode_text(self, text: str) -> Tensor:
        length = self.transforms["max_length"]
        ids = self.tokenizer(" ".join(text.split()), padding="max_length", max_length=length, return_tensors="pt")
        return self.umt5(**ids).last_hidden_state * ids.attention_mask[..., None]

    def encode(self, video: Tensor) -> Tensor:
        mean, std = (torch.tensor(self.vae.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
        return (self.vae.encode(video).latent_dist.mode() - mean) / std

    def start_window(self, anchor: Tensor) -> Tensor:
        mean = torch.tensor([0.48145466, 0.4578275, 0.40821073]).view(3, 1, 1)
        std = torch.tensor([0.26862954, 0.26130258, 0.27577711]).view(3, 1, 1)
        pixels = (functional.interpolate(anchor[:, :, 0], (224, 224), mode="bicubic") / 2 + 0.5 - mean) / std
        self.image = self.clip(pixels, output_hidden_states=True).hidden_states[-2]
        latents = self.encode(functional.pad(anchor, (0, 0, 0, 0, 0, self.config["num_frames"] - 1)))
        mask = torch.zeros_like(latents[:, :4])
        mask[:, :, 0] = 1
        self.y = torch.cat([mask, latents], 1)
        self.caches: list[Cache] = [[], []]
        return latents[:, :, :1]

    def denoise(self, like: Tensor, position: int, texts: list[Tensor], state: Tensor) -> Tensor:
        shapes = (1, like.shape[1], 2, *like.shape[3:]), (1, self.config["action_horizon"], self.config["action_dim"])
        video, actions = (torch.randn(shape, generator=torch.Generator().manual_seed(1140)) for shape in shapes)
        settings = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 5}
        solvers = [UniPCMultistepScheduler(**settings) for _ in shapes]
        for solver in solvers:
            solver.set_timesteps(sigmas=0.999 * (1 - np.arange(16) / 16))
        for step, timestep in enumerate(solvers[0].timesteps):
            if step in EVALUATED:
                (positive, action_flow, _), (negative, _, _) = (
                    self.forward(video, position, int(timestep), text, cache, actions, state)
                    for text, cache in zip(texts, self.caches, strict=True)
                )
            video = solvers[0].step(negative + 5 * (positive - negative), timestep, video).prev_sample
            actions = solvers[1].step(action_flow, timestep, actions).prev_sample
        return actions

    def linear(self, name: str, x: Tensor) -> Tensor:
        return x @ self.robot[f"{name}.W"][0] + self.robot[f"{name}.b"]

    def mlp(self, name: str, x: Tensor) -> Tensor:
        return self.linear(f"{name}.layer2", self.linear(f"{name}.layer1", x).relu())

    def forward(
        self,
        latents: Tensor,
        position: int,
        timestep: int,
        text: Tensor,
        cache: Cache,
        actions: Tensor | None = None,
        state: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Cache]:
        """diffusers' transformer has no cache and no action tokens, so this walks its submodules."""
        dit = self.dit
        heads = self.sizes["num_heads"]
        dim = self.sizes["dim"]
        _, channels, frames, height, width = latents.shape
        if self.sizes.get("concat_first_frame_latent", True):
            first = min(position, self.y.shape[2] - frames)
            latents = torch.cat([latents, self.y[:, :, first : first + frames]], 1)
        x = dit.patch_embedding(latents).flatten(2).transpose(1, 2)
        video_tokens = x.shape[1]
        spatial = 2 * (dim // heads // 6)
        grid = torch.cartesian_prod(
            position + torch.arange(frames), torch.arange(height // 2), torch.arange(width // 2)
        )
        widths = dim // heads - 2 * spatial, spatial, spatial
        turns = torch.cat([angles(axis, n) for axis, n in zip(grid.T, widths, strict=True)], 1)
        if actions is not None:
            horizon = actions.shape[1]
            block = (position - 1) // 2
            code = get_timestep_embedding(torch.full((horizon,), timestep), dim, downscale_freq_shift=0)[None]
            hidden = self.linear("action_encoder.W2", torch.cat([self.linear("action_encoder.W1", actions), code], 2))
            x = torch.cat([x, self.linear("action_encoder.W3", functional.silu(hidden))], 1)
            x = torch.cat([x, self.mlp("state_encoder", state)], 1)
            places = torch.cat([block * horizon + torch.arange(horizon), torch.tensor([block])])
            turns = torch.cat([turns, angles(places, dim // heads)])
        rotation = torch.polar(torch.ones_like(turns), turns)[:, None]

        def rotated(y: Tensor) -> Tensor:
            pairs = torch.view_as_complex(y.double().view(1, -1, heads, dim // heads // 2, 2))
            return torch.view_as_real(pairs * rotation).flatten(3).float().transpose(1, 2)

        timesteps = torch.full((x.shape[1],), timestep)
        time, projected, text, image = dit.condition_embedder(timesteps, text, self.image, timestep_seq_len=x.shape[1])
        context = torch.cat([image, text], 1)
        extended = []
        for layer, block in enumerate(dit.blocks):
            m = (block.scale_shift_table + projected.unflatten(2, (6, -1))).unbind(2)
            attention = block.attn1
            hidden = block.norm1(x) * (1 + m[1]) + m[0]
            key = rotated(attention.norm_k(attention.to_k(hidden)))
            value = attention.to_v(hidden).unflatten(2, (heads, -1)).transpose(1, 2)
            if cache:
                key = torch.cat([cache[layer][0], key], 2)
                value = torch.cat([cache[layer][1], value], 2)
            extended.append((key, value))
            query = rotated(attention.norm_q(attention.to_q(hidden)))
            attended = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
            x = x + m[2] * attention.to_out[0](attended)
            x = x + block.attn2(block.norm2(x), context)
            x = x + m[5] * block.ffn(block.norm3(x) * (1 + m[4]) + m[3])
        shift, scale = (dit.scale_shift_table + time[:, :, None]).unbind(2)
        patches = dit.proj_out(dit.norm_out(x) * (1 + scale) + shift)[:, :video_tokens]
        flow = patches.view(frames, height // 2, width // 2, 2, 2, channels).permute(5, 0, 1, 3, 2, 4)
        action_flow = self.mlp("action_decoder", x[:, video_tokens:-1])
        return flow.reshape(1, channels, frames, height, width), action_flow, extended
