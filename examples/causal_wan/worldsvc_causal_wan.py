"""Endless video from text, with a Wan transformer that was distilled to be causal, as in Self-Forcing."""

from collections.abc import Mapping

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from worldsvc import sdk
from worldsvc.sdk import wan

CHUNK = 3  # Latent frames that a step generates.
CACHED = 6  # Latent frames that the KV cache keeps.
TIMESTEPS = (1000, 750, 500, 250)


class Options(BaseModel):
    size: wan.VideoSize = (832, 480)


class State(sdk.SessionView):
    """Everything that changes is in the session, so the server can count, move, fork and recover it."""

    seed: sdk.Item[int] = sdk.Item()
    position: sdk.Item[int] = sdk.Item(int)  # How many latent frames have been generated.
    prompt_ids: sdk.Item[tuple[int, ...]] = sdk.Item(tuple)
    text_context: sdk.Item[wan.Context] = sdk.Item()
    kv_cache: sdk.Item[tuple[Tensor, ...]] = sdk.Item(tuple)
    decoder_cache: sdk.Item[tuple[Tensor, ...]] = sdk.Item(tuple)


class CausalWan(sdk.Model):
    warm_up_steps = CACHED // CHUNK + 1  # Until a step has read a full cache.

    def __init__(self, networks: nn.ModuleDict, adapter: "CausalWanAdapter", plan: sdk.MemoryPlan) -> None:
        self.networks = networks
        self.text_length = adapter.text_length
        self.tokenize = wan.PromptTokenizer(adapter.tokenizer.fetch(), self.text_length)
        self.sampler = wan.FewStepSampler(networks.transformer, TIMESTEPS, warp=True, shift=5)
        self.noise_shape = (len(TIMESTEPS), 1, networks.vae.config.z_dim, CHUNK, *adapter.latent_size())
        self.plan = plan
        self.constants = self.sampler.times
        self.workspace_bytes = plan.workspace

    def session_bytes(self, mode: str, inputs: sdk.Values) -> int:
        return self.plan.session

    def open(self, step: sdk.Step, inputs: sdk.Values, seed: int | None) -> sdk.Slices[None]:
        State(step.session_id, step.manager).seed = seed or 0
        yield

    def step(self, step: sdk.Step, inputs: sdk.Values) -> sdk.Slices[sdk.Values]:
        state = State(step.session_id, step.manager)
        transformer = self.networks.transformer
        prompt_ids = self.tokenize(inputs.get("prompt", ""))
        if prompt_ids != state.prompt_ids:
            state.prompt_ids = prompt_ids
            state.text_context = transformer.text_context(self.networks.text_encoder(prompt_ids), self.text_length)

        # The noise depends only on the seed and the position, so a fork or a rewind draws the same.
        random = np.random.default_rng([state.seed, state.position])
        noise = torch.from_numpy(random.standard_normal(self.noise_shape, np.float32))
        noise = sdk.to_device(noise, transformer.device)
        conditions = wan.ChunkConditions(state.position, state.text_context, state.kv_cache)
        step.timing.enter("denoise")
        denoising = self.sampler.denoise(noise, conditions, on_step=step.timing.end_denoising_step)
        latents = yield from step.sample("latents", denoising)

        step.timing.enter("commit")
        blocks = yield from self.sampler.commit(latents, conditions)
        state.kv_cache = (*state.kv_cache, *blocks)[-CACHED:]
        state.position += CHUNK

        step.timing.enter("decode")
        video, cache = yield from self.networks.vae.decode(latents, state.decoder_cache, on_frames=step.on_frames)
        state.decoder_cache = tuple(cache)
        return {"frames": sdk.Video(video)}


class CausalWanAdapter(sdk.Adapter):
    Options = Options

    def __init__(self, repository: sdk.Repository, options: Mapping[str, str]) -> None:
        super().__init__(repository, options)
        self.name = repository.name
        self.width, self.height = sdk.parse_config(Options, options, "--option").size
        self.files = {
            "transformer": wan.TransformerFile(repository, "causal_wan.safetensors"),
            "text_encoder": wan.TextEncoderFile(repository),
            "vae": wan.VaeFile(repository),
        }
        self.tokenizer = sdk.CheckpointFile(repository, wan.TextEncoderFile.TOKENIZER)
        self.text_length = self.files["transformer"].settings.text_len

    @staticmethod
    def recognises(repository: sdk.Repository) -> bool:
        return repository.has("causal_wan.safetensors")

    def describe(self) -> sdk.Description:
        frames = sdk.Field(kind="frames", shape=(self.height, self.width, 3), required=True)
        play = sdk.Mode(inputs={"prompt": sdk.Field(kind="text")}, outputs={"frames": frames})
        return sdk.Description(name=self.name, family="causal_wan", modes={"play": play}, fps=16)

    def latent_size(self) -> tuple[int, int]:
        scale = self.files["vae"].config().spatial_scale
        return self.height // scale, self.width // scale

    def outline(self, workspace: sdk.Workspace | None = None) -> nn.ModuleDict:
        networks = nn.ModuleDict()
        with torch.device("meta"):
            networks.transformer = wan.WanTransformer(self.files["transformer"].config(), workspace)
            networks.text_encoder = wan.TextEncoder(self.files["text_encoder"].config())
            networks.vae = wan.WanVae(self.files["vae"].config())
        return networks

    def plan(self, dtype: torch.dtype, prompt: str | None = None) -> sdk.MemoryPlan:
        networks = self.outline()
        config = networks.transformer.config
        height, width = self.latent_size()
        frame_tokens = height * width // wan.PATCH**2
        _, decoder_cache = wan.WanVae.cache_elements(networks.vae.config, self.height, self.width)
        items = {
            "kv_cache": dtype.itemsize * config.kv_elements(CACHED * frame_tokens),
            "text_context": dtype.itemsize * config.text_elements(self.text_length, self.text_length),
            "decoder_cache": dtype.itemsize * decoder_cache,
        }
        layer_kv = dtype.itemsize * 2 * (CACHED + CHUNK) * frame_tokens * config.dim
        weights = sdk.weight_bytes(networks, dtype)
        return sdk.MemoryPlan(weights, items, session=sum(items.values()), on_request={}, workspace=layer_kv)

    def load(self, device: torch.device, dtype: torch.dtype, workspace: sdk.Workspace) -> CausalWan:
        for file in self.files.values():
            file.fetch()  # First, because the networks' sizes are read from the files.
        networks = self.outline(workspace)
        for name, file in self.files.items():
            file.load_into(networks[name], device, dtype)
        return CausalWan(networks, self, self.plan(dtype))
