"""The `worldsvc` command. Each command imports what it needs itself, so that `--help` appears at once."""

import logging
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from worldsvc.cli import admin
from worldsvc.cli.flags import (
    AdapterOptions,
    AdminKey,
    Config,
    Device,
    Dtype,
    Fp8,
    Lora,
    LoraDir,
    Model,
    OffloadMode,
    OffloadTo,
    PerfLog,
    Prefetch,
    Reduction,
)
from worldsvc.logs import configure_logging, log_as_json
from worldsvc.protocol.errors import StartupError

app = typer.Typer(
    help="Serve interactive world models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def serve(
    context: typer.Context,
    models: Annotated[
        list[str] | None, typer.Argument(metavar="[MODEL]...", help="Folders or hub ids.  [default: tabletop]")
    ] = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on.  [default: 127.0.0.1]")] = None,
    port: Annotated[int | None, typer.Option(help="0 takes any free port.  [default: 8000]")] = None,
    device: Device = None,
    dtype: Dtype = None,
    option: AdapterOptions = None,
    robot_reply: Annotated[
        str | None, typer.Option(help="array or map: the reply to a request with `endpoint`.  [default: array]")
    ] = None,
    max_sessions: Annotated[int | None, typer.Option(help="More are refused.  [default: 4096]")] = None,
    state_dir: Annotated[
        Path | None, typer.Option(help="For sessions and jobs.  [default: ~/.local/state/worldsvc/PORT]")
    ] = None,
    persist: Annotated[
        bool | None, typer.Option(help="Keep sessions across crashes and restarts.  [default: on]")
    ] = None,
    durability: Annotated[
        str | None,
        typer.Option(help="grouped syncs journals within a second, and strict before each reply.  [default: grouped]"),
    ] = None,
    memory_budget: Annotated[
        list[str] | None, typer.Option(metavar="DEVICE=SIZE", help="For session state: cpu, cuda:N or disk.")
    ] = None,
    session_ttl: Annotated[
        float | None, typer.Option(help="Seconds until a disconnected session ends.  [default: 3600]")
    ] = None,
    hang_timeout: Annotated[
        float | None, typer.Option(help="Seconds until a stuck worker is replaced.  [default: 120]")
    ] = None,
    api_key: Annotated[list[str] | None, typer.Option(help="A key that clients must send; may be repeated.")] = None,
    admin_key: AdminKey = None,
    allow_unauthenticated: Annotated[
        bool | None, typer.Option("--allow-unauthenticated", help="Listen beyond loopback with no key.")
    ] = None,
    allow_origin: Annotated[list[str] | None, typer.Option(help="An origin whose pages may connect.")] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="Serve HTTPS and WSS with this PEM certificate.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its private key, if that is in another file.")] = None,
    max_sessions_per_key: Annotated[int | None, typer.Option(help="[default: 1024]")] = None,
    max_connections: Annotated[int | None, typer.Option(help="[default: 4096]")] = None,
    max_jobs: Annotated[int | None, typer.Option(help="Unfinished jobs; more get 429.  [default: 32]")] = None,
    job_ttl: Annotated[float | None, typer.Option(help="Seconds for which results are kept.  [default: 86400]")] = None,
    image_host: Annotated[
        list[str] | None, typer.Option(help="A host that image URLs may name; may be repeated.")
    ] = None,
    workers: Annotated[int | None, typer.Option(help="How many copies of the models.  [default: as --device]")] = None,
    parallel: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODE=N",
            help="Split each copy over N devices: guidance, ulysses, ring, tensor or fsdp. "
            "Repeat it to combine guidance with one other mode.",
        ),
    ] = None,
    ray_address: Annotated[str | None, typer.Option(help="Run the workers on this Ray cluster.")] = None,
    max_batch: Annotated[int | None, typer.Option(help="Sessions in one pass; 1 is bit-exact.  [default: 16]")] = None,
    compile: Annotated[bool | None, typer.Option(help="Use torch.compile.  [default: on a GPU]")] = None,
    cuda_graphs: Annotated[bool | None, typer.Option("--cuda-graphs", help="Replay blocks as CUDA graphs.")] = None,
    decode_on: Annotated[
        str | None,
        typer.Option(metavar="stream|cuda:N", help="Decode a stream's chunk there while the next is denoised."),
    ] = None,
    fp8: Fp8 = None,
    offload: OffloadMode = None,
    offload_to: OffloadTo = None,
    prefetch: Prefetch = None,
    lora_dir: LoraDir = None,
    lora: Lora = None,
    device_reduction: Reduction = None,
    perf_log: PerfLog = None,
    log_format: Annotated[
        str | None, typer.Option(help="text, or json for one object a line.  [default: text]")
    ] = None,
    config: Config = None,
) -> None:
    """Run the server. Each flag can also be set as a WORLDSVC_* variable."""
    import asyncio

    from worldsvc.server import run
    from worldsvc.settings import read_settings

    settings = read_settings({name: value for name, value in context.params.items() if name != "config"}, config)
    if settings.log_format == "text":
        asyncio.run(run.serve(settings))
        return
    log_as_json()
    try:
        asyncio.run(run.serve(settings))
    except StartupError as error:
        logging.getLogger(__name__).critical("%s", error)
        raise typer.Exit(1) from error


@app.command()
def generate(
    output: Annotated[
        Path,
        typer.Option(help="Its ending says what to make: .mp4, .gif, .npy, .png, .jpg, .webp, .wav, .flac or .mp3."),
    ],
    model: Model = "tabletop",
    prompt: Annotated[str, typer.Option(help="What to make.")] = "",
    controls: Annotated[str | None, typer.Option(help="For games: 'forward, forward yaw=0.1', by chunk.")] = None,
    poses: Annotated[Path | None, typer.Option(help="A camera's path to follow: .npy or .json.")] = None,
    intrinsics: Annotated[Path | None, typer.Option(help="That camera's fx, fy, cx and cy: .npy or .json.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="The start image, or those to edit.")] = None,
    size: Annotated[str | None, typer.Option(metavar="WxH")] = None,
    frames: int | None = None,
    fps: float | None = None,
    steps: int | None = None,
    guidance: float | None = None,
    guidance_2: Annotated[float | None, typer.Option(help="For Wan 2.2's second expert.")] = None,
    boundary_ratio: Annotated[float | None, typer.Option(help="Where that expert takes over.")] = None,
    flow_shift: float | None = None,
    negative_prompt: str | None = None,
    true_cfg_scale: Annotated[float | None, typer.Option(help="Guidance away from the negative prompt.")] = None,
    seconds: Annotated[float | None, typer.Option(help="The length of audio or video.")] = None,
    layers: Annotated[int | None, typer.Option(help="How many an image is taken apart into.")] = None,
    cache_threshold: Annotated[float | None, typer.Option(help="Lossy: above 0, similar steps are skipped.")] = None,
    n: Annotated[int | None, typer.Option("--n", help="How many outputs: NAME-0, NAME-1 and so on.")] = None,
    seed: int | None = None,
    as_float: Annotated[bool, typer.Option("--float", help="Write .npy as float32 in [0, 1].")] = False,
    device: Device = None,
    dtype: Dtype = None,
    option: AdapterOptions = None,
    offload: OffloadMode = None,
    offload_to: OffloadTo = None,
    prefetch: Prefetch = None,
    lora_dir: LoraDir = None,
    lora: Lora = None,
    device_reduction: Reduction = None,
    perf_log: PerfLog = None,
) -> None:
    """Make a video, images or audio, without a server. What is not set takes the model's default."""
    from worldsvc.cli.generate import generate_files, read_file
    from worldsvc.settings import read_settings

    flags: dict[str, object] = {
        "device": device,
        "dtype": dtype,
        "option": option,
        "device_reduction": device_reduction,
    }
    flags |= {"offload": offload, "offload_to": offload_to, "prefetch": prefetch, "lora": lora}
    flags |= {"lora_dir": lora_dir or Path.cwd(), "models": [model], "perf_log": perf_log}
    fields = {
        "prompt": prompt,
        "negative_prompt": negative_prompt,
        "controls": controls,
        "poses": poses and read_file("--poses", poses),
        "intrinsics": intrinsics and read_file("--intrinsics", intrinsics),
        "size": size,
        "num_frames": frames,
        "fps": fps,
        "num_inference_steps": steps,
        "guidance_scale": guidance,
        "guidance_scale_2": guidance_2,
        "boundary_ratio": boundary_ratio,
        "flow_shift": flow_shift,
        "seed": seed,
        "true_cfg_scale": true_cfg_scale,
        "seconds": seconds,
        "layers": layers,
        "cache_threshold": cache_threshold,
        "n": n,
        "output_type": "float" if as_float else None,
    }
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the unfinished file is removed.
    generate_files(read_settings(flags), fields, image or [], output)


@app.command()
def plan(
    model: Model = "tabletop",
    device: Device = None,
    dtype: Annotated[str | None, typer.Option(help="By default both bfloat16 and float32 are shown.")] = None,
    option: AdapterOptions = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Plan for a card of this size.")] = None,
    offload: OffloadMode = None,
    offload_to: OffloadTo = None,
    prefetch: Prefetch = None,
    fp8: Fp8 = None,
    prompt: Annotated[str | None, typer.Option(help="Plan for this prompt, not for the longest one.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print exact bytes as JSON.")] = False,
    tflops: Annotated[float | None, typer.Option(help="The device's sustained TFLOP/s, if not an H100's.")] = None,
) -> None:
    """Show a model's weights, a session's bytes, and how many sessions and streams fit. Downloads no weights."""
    from worldsvc.cli.plan import print_plan
    from worldsvc.settings import read_settings

    flags: dict[str, object] = {"models": [model], "device": device, "dtype": dtype, "option": option, "fp8": fp8}
    flags |= {"offload": offload, "offload_to": offload_to, "prefetch": prefetch}
    print_plan(read_settings(flags), memory, prompt, as_json, tflops)


app.add_typer(admin.app)


@app.command()
def replay(
    recording: Annotated[Path, typer.Argument(help="A folder that Client.record wrote.")],
    url: Annotated[str, typer.Option(help="The server's address.")] = "ws://127.0.0.1:8000",
    api_key: Annotated[str | None, typer.Option(envvar="WORLDSVC_CLIENT_KEY", help="If the server has keys.")] = None,
    model: Annotated[str | None, typer.Option(help="Replaces the recorded model.")] = None,
    tolerance: Annotated[float, typer.Option(min=0, help="For actions and other numbers.")] = 1e-4,
    levels: Annotated[int, typer.Option(min=0, help="For frames, in levels of 255.")] = 1,
) -> None:
    """Send a recorded episode to a server, and report the differences. The exit status is 1 if any is too large."""
    from worldsvc.cli.replay import print_replay

    raise typer.Exit(0 if print_replay(recording, url, api_key, model, tolerance, levels) else 1)


perf = typer.Typer(help="Compare the records of --perf-log with a stored baseline.", no_args_is_help=True)
app.add_typer(perf, name="perf")

Log = Annotated[Path, typer.Argument(help="A file that --perf-log wrote.")]
BaselineFile = Annotated[Path, typer.Option("--baseline", help="The common baseline, a JSON file.")]
ScenarioName = Annotated[str | None, typer.Option(help="Take all records as this scenario, not by their model.")]
Platform = Annotated[
    str | None, typer.Option(envvar="WORLDSVC_PERF_PLATFORM", help="Use BASELINE.PLATFORM.json over the common one.")
]


@perf.command()
def check(
    log: Log,
    baseline: BaselineFile,
    scenario: ScenarioName = None,
    platform: Platform = None,
    profile: Annotated[str, typer.Option(envvar="WORLDSVC_PERF_PROFILE", help="Of tolerances.")] = "pr_test",
) -> None:
    """Report what is slower or much faster. The exit status is 1 if anything is slower."""
    from worldsvc.cli.perf import comparing, records

    raise typer.Exit(0 if comparing.check(records.read_log(log, scenario), baseline, platform, profile) else 1)


@perf.command()
def record(log: Log, baseline: BaselineFile, scenario: ScenarioName = None, platform: Platform = None) -> None:
    """Make the log's scenarios the baseline. The file's other content stays."""
    from worldsvc.cli.perf import baselines, records

    file = baseline if platform is None else baselines.platform_file(baseline, platform)
    scenarios = {name: each.times for name, each in records.read_log(log, scenario).items()}
    baselines.write_scenarios(file, scenarios)
    print(f"recorded {', '.join(scenarios)} in {file}")


def main() -> None:
    configure_logging()
    try:
        app()
    except StartupError as error:
        sys.exit(f"worldsvc: {error}")
