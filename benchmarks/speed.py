"""Kinoray beside stock and tuned diffusers, on one GPU in one run.

    python -m benchmarks.speed hunyuan-1.5-480p-t2v:832x480x33:30 --http

A case is MODEL:[WIDTHxHEIGHTx]FRAMES:STEPS. See docs/performance.md.
"""

import json
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any
from unittest.mock import patch

import numpy as np
import torch
import typer
from kinoray_client.cli.fields import loose
from torch.nn.attention import sdpa_kernel

from benchmarks import contenders, service
from benchmarks.backlog import Backlog, time_backlog
from benchmarks.contenders import Timing
from benchmarks.kernels import profiled
from kinoray.accel.cache import Cache
from kinoray.config.catalog import Catalog
from kinoray.config.settings import Settings
from kinoray.engine.local import LocalPipeline
from kinoray.evaluation.baseline import baseline
from kinoray.loading.loader import Loader
from kinoray.media.pictures import open_picture
from kinoray.models.parallel import Parallel
from kinoray.models.progress import Step
from kinoray.models.request import PictureInfo, Plan, Request
from kinoray.models.speed import FAST, Speed, exact_steps

PROMPT = (
    "A red kite climbs over a windy beach at sunset while two children run along the waterline, "
    "the camera tracking them from the side, warm light, shallow depth of field"
)
CASE = re.compile(r"(?P<model>[^:]+):(?:(?P<width>\d+)x(?P<height>\d+)x)?(?P<frames>\d+):(\d+)")
COLD_STEPS = 2
"""A first step is always exact, and diffusers' size-dependent schedules give NaN for only one."""
WARMING_FRAMES = 17
EXACT: dict[str, Any] = {"prompt_cache": False}
"""The timed request repeats the cold one's prompt, and must not find it cached."""
EIGHT_BIT = "+ 8-bit attention"
RUNGS = {EIGHT_BIT: ("int8_attention_after", "fp8_attention_after"), "+ fp8_after": ("fp8_after",)}
FIXED_TURBO = {"preset": "turbo", "forecast_cache": {"threshold": None}}
"""Random weights say nothing of the output's pace, so this skips the most that `turbo` may."""


@dataclass(frozen=True)
class Row:
    case: str
    contender: str
    timing: Timing
    """Its steps are those with all of the contender's techniques, and without compiling."""
    cold: float | None = None
    """A first, short request, with any compiling. Over HTTP: with loading too."""
    whole: float | None = None
    """A request of the model's default steps, put together from the timed parts."""


def named(pairs: list[str] | None) -> dict[str, Any]:
    return {name: loose(value) for name, _, value in (pair.partition("=") for pair in pairs or [])}


def plan_of(
    catalog: Catalog, case: str, picture: Path | None, fields: dict[str, Any] | None = None
) -> tuple[Plan, list[bytes]]:
    if not (found := CASE.fullmatch(case)):
        raise typer.BadParameter(f"{case} is not MODEL:[WIDTHxHEIGHTx]FRAMES:STEPS")
    model, width, height, frames, steps = found.groups()
    if int(steps) < COLD_STEPS:
        raise typer.BadParameter(f"{case} needs at least {COLD_STEPS} steps")
    shape = {"width": width, "height": height, "num_frames": frames} | (fields or {})
    return plan_for(catalog, shape | {"model": model, "num_inference_steps": steps}, picture)


def plan_for(
    catalog: Catalog, fields: dict[str, Any], picture: Path | None
) -> tuple[Plan, list[bytes]]:
    request = Request.model_validate({"prompt": PROMPT, "seed": 0} | fields)
    if catalog.choose(request).tasks != ("i2v",):
        return catalog.plan(request), []
    if picture is None:
        raise typer.BadParameter(f"{request.model} needs --picture")
    size = open_picture(data := picture.read_bytes()).size
    pictures = (PictureInfo(width=size[0], height=size[1]),)
    return catalog.plan(request.model_copy(update={"pictures": pictures})), [data]


def with_steps(plan: Plan, steps: int) -> Plan:
    return plan.model_copy(update={"num_inference_steps": min(steps, plan.num_inference_steps)})


def ladder(eager: bool, fast: bool, additions: list[str]) -> list[dict[str, dict[str, Any]]]:
    """Our contenders' `speed` settings by name. Each rung keeps what those before it added.

    Rungs in one group differ only in what a request may turn off, so they share a loaded model.
    """
    speed, rungs = EXACT, {"exact": EXACT}
    if fast:
        for rung, names in RUNGS.items():
            speed = rungs[rung] = speed | {name: FAST[name] for name in names}
        speed = rungs["fast"] = EXACT | {"preset": "fast"}
    groups = [{"exact, not compiled": EXACT | {"compile": False}}, rungs] if eager else [rungs]
    for addition in additions:
        name, _, value = addition.partition("=")
        speed = speed | {name: loose(value)}
        groups.append({f"+ {addition}": speed})
    return groups


def steps_before_all(speed: Speed, count: int) -> int:
    """How many of `count` steps come before the first that has all of these techniques."""
    sparse = speed.sparse_attention.dense_steps if speed.sparse_attention else None
    shares = speed.int8_attention_after, speed.fp8_after, sparse
    waits = [exact_steps(share, count) for share in shares if share is not None]
    return min(max(waits, default=0), count - 1)


def whole(timing: Timing, steps: list[float]) -> float:
    return timing.encode + sum(steps) + timing.decode


def ours(
    pipeline: LocalPipeline,
    catalogs: dict[str, Catalog],
    case: str,
    plan: Plan,
    pictures: list[bytes],
) -> Iterator[Row]:
    """One group of the ladder. The model is loaded, and compiled, as for its last rung."""
    for engine in (pipeline.encoder, pipeline.denoiser, pipeline.vae):
        engine.load(plan.model)
    run = partial(contenders.time_ours, pipeline, pictures=pictures)
    cold: float | None = run(with_steps(plan, COLD_STEPS)).request
    count, steps = plan.num_inference_steps, list[float]()
    for name, catalog in catalogs.items():
        spec = catalog.choose(Request(prompt=PROMPT, model=plan.model))
        with patch.object(pipeline.denoiser, "_lossy", return_value=spec.speed):
            timing = run(plan)
        timing = replace(timing, steps=timing.steps[steps_before_all(spec.speed, count) : count])
        # Until this rung's technique sets in, its steps are those of the rungs before it.
        usual = spec.defaults.num_inference_steps
        first = steps_before_all(spec.speed, usual)
        steps = steps[:first] + [timing.step] * (usual - first)
        yield Row(case, name, timing, cold, whole(timing, steps) if len(steps) == usual else None)
        cold = None


def profile_last_step(
    pipeline: LocalPipeline, title: str, plan: Plan, pictures: list[bytes]
) -> None:
    with ExitStack() as profiling:

        def on_step(step: Step) -> None:
            if step.done == step.total - 1:
                profiling.enter_context(profiled(title))
            elif step.done == step.total:
                profiling.close()

        pipeline.denoise(with_steps(plan, COLD_STEPS), pictures, on_step=on_step)


def turbo_row(
    pipeline: LocalPipeline, rungs: dict[str, Row], plan: Plan, pictures: list[bytes], timed: bool
) -> Row:
    """A request of the default steps. Its step is the mean over those that run and the others."""
    usual = pipeline.denoiser.spec(plan.model).defaults.num_inference_steps
    count, case = max(usual, plan.num_inference_steps), rungs["exact"].case
    plan = plan.model_copy(update={"num_inference_steps": count})
    speed = Speed.model_validate(EXACT | FIXED_TURBO).of(plan)
    with patch.object(pipeline.denoiser, "_lossy", return_value=speed):
        if timed or speed.is_few(plan):
            timing = contenders.time_ours(pipeline, plan, pictures)
            timing = replace(timing, steps=[fmean(timing.steps)], frames=None)
            return Row(case, "turbo", timing, whole=timing.request)
        # Without its blocks the model takes no time, and still shows which steps would run.
        with patch.object(Cache, "run", lambda _, count, tokens, *rest: tokens):
            skipped = contenders.time_ours(pipeline, plan, pictures).skipped
    timing, runs = rungs[EIGHT_BIT].timing, round(count * (1 - skipped))
    steps = [rungs["exact"].timing.step] + [timing.step] * (runs - 1)
    seconds = whole(timing, steps)
    timing = replace(timing, steps=[sum(steps) / count], request=seconds, frames=None)
    return Row(case, "turbo, extrapolated", replace(timing, skipped=skipped), whole=seconds)


def with_cache(best: Row, turbo: Row) -> Row:
    """The most that any cache could give diffusers at `turbo`'s share: skipped steps are free."""
    runs = 1 - turbo.timing.skipped
    timing = replace(best.timing, steps=[best.timing.step * runs], frames=None)
    ends = timing.encode + timing.decode
    timing = replace(timing, request=ends + (timing.request - ends) * runs)
    assert best.whole
    name = f"{best.contender}, less {turbo.timing.skipped:.0%} of its steps"
    return Row(best.case, name, timing, whole=ends + (best.whole - ends) * runs)


def theirs(
    catalog: Catalog,
    case: str,
    plan: Plan,
    pictures: list[bytes],
    tile: bool,
    tune: bool,
    stock_writer: bool,
) -> Iterator[Row]:
    spec = catalog.choose(Request(prompt=PROMPT, model=plan.model))
    stock = baseline(spec, Loader.detect())
    if tile:
        stock.pipeline.vae.enable_tiling()
    run = partial(contenders.time_diffusers, stock, pictures=pictures, stock_writer=stock_writer)

    def row(name: str) -> Row:
        timing = run(plan)
        timing = replace(timing, steps=timing.steps[1:])  # The first warms up, or compiles.
        steps = [timing.step] * spec.defaults.num_inference_steps
        return Row(case, name, timing, whole=whole(timing, steps))

    brief = plan.model_copy(update={"num_frames": min(plan.num_frames, WARMING_FRAMES)})
    with contenders.largest_attention() as caught:
        run(with_steps(brief, COLD_STEPS))
    backends = contenders.fastest_backends(caught.pop())
    yield row("stock diffusers")
    if tune:
        for transformer in contenders.transformers_of(stock):
            transformer.compile_repeated_blocks()
        with sdpa_kernel(backends, set_priority=True):
            yield row(f"tuned diffusers ({backends[0].name.split('_')[0].lower()})")


def degrees(gpus: int, mode: str) -> dict[str, int]:
    """`cfg` takes a factor of two, the one other mode the rest, and `shard` goes over all."""
    named = set(mode.split("+"))
    splits, branches = named - {"cfg", "shard"}, 2 if "cfg" in named else 1
    chosen = {"cfg": branches} | dict.fromkeys(splits, gpus // branches)
    chosen |= {"shard": gpus // chosen.get("tensor", 1)} if "shard" in named else {}
    if not splits <= {"ulysses", "ring", "tensor"} or Parallel(**chosen).ranks("denoiser") != gpus:
        raise typer.BadParameter(f"{mode} does not make {gpus} ranks; see docs/guides/parallel.md")
    return chosen


def table(rows: list[Row]) -> str:
    stock = {row.case: row.timing for row in rows if row.contender == "stock diffusers"}
    lines = [
        "| Case | Contender | Step, s (range) | Speed-up | Encode, s | Decode, s | Request, s "
        "| At default steps, s | Cold, s | Peak GiB | Decode, GiB | PSNR, dB |",
        "|" + "---|" * 12,
    ]
    for row in rows:
        timing, base = row.timing, stock.get(row.case)
        psnr = speed_up = ""
        if base is not None and base is not timing:
            speed_up = f"{base.step / timing.step:.2f}x"
            if timing.frames is not None and base.frames is not None:
                error = np.mean((timing.frames.astype(float) - base.frames) ** 2)
                psnr = f"{10 * np.log10(255**2 / error):.1f}" if error else "equal"
        spread = f" ({min(timing.steps):.3f}-{max(timing.steps):.3f})" * (len(timing.steps) > 1)
        lines.append(
            f"| {row.case} | {row.contender} | {timing.step:.3f}{spread} | {speed_up} "
            f"| {timing.encode:.2f} | {timing.decode:.2f} "
            f"| {timing.request:.2f} | {_cell(row.whole)} | {_cell(row.cold)} "
            f"| {timing.peak_gib:.1f} | {_cell(timing.decode_gib)} | {psnr} |"
        )
    return "\n".join(lines)


def _cell(figure: float | None) -> str:
    return f"{figure:.1f}" if figure else ""


def backlog_table(rows: list[Row], name: str, backlogs: dict[str, Backlog]) -> str:
    """`name` is the contender that was served."""
    requests = {(row.case, row.contender): row.timing.request for row in rows}
    lines = [
        "| Case | Jobs | Denoiser busy | Per hour | Stock loop, per hour | Over HTTP, s "
        "| In one process, s | Start, s | First request, s | GPU, GiB |",
        "|" + "---|" * 10,
    ]
    for case, each in backlogs.items():
        stock = requests.get((case, "stock diffusers"))
        loop = f"{3600 / stock:.0f}" if stock else ""
        lines.append(
            f"| {case} | {name} | {each.rate.busy:.1%} | {each.rate.per_hour:.0f} | {loop} "
            f"| {each.request:.2f} | {requests[case, name]:.2f} "
            f"| {each.start:.0f} | {each.cold:.0f} | {each.peak_gib:.1f} |"
        )
        if rate := each.lossless:
            lines.append(
                f"| {case} | lossless | {rate.busy:.1%} | {rate.per_hour:.0f} | {loop} | | | | | |"
            )
    return "\n".join(lines)


def main(
    cases: list[str],
    picture: Annotated[Path | None, typer.Option(help="For image-to-video models")] = None,
    published: Annotated[bool, typer.Option(help="Published weights, not full-size twins")] = False,
    eager: Annotated[bool, typer.Option(help="Also `exact` without compiling")] = False,
    fast: Annotated[bool, typer.Option(help="Also `fast`, one technique at a time")] = True,
    turbo: Annotated[bool, typer.Option(help="Also `turbo`, from the steps that run")] = False,
    whole_turbo: Annotated[bool, typer.Option(help="Also time all of `turbo`'s request")] = False,
    add: Annotated[
        list[str] | None, typer.Option(help="A row with one more `speed` option, as NAME=VALUE")
    ] = None,
    speed: Annotated[
        list[str] | None, typer.Option(help="A `speed` option of all our rows, as NAME=VALUE")
    ] = None,
    backlog: Annotated[int, typer.Option(help="Also serve this many jobs, as the last row")] = 0,
    http: Annotated[bool, typer.Option(help="Also through `serve run` and HTTP")] = False,
    gpus: Annotated[
        int, typer.Option(min=1, help="Above 1: also a process group, through HTTP")
    ] = 1,
    mode: Annotated[str, typer.Option(help="[cfg+]ulysses|ring|tensor[+shard]")] = "ulysses",
    baselines: Annotated[int, typer.Option(help="0: none; 1: stock; 2: stock and tuned")] = 2,
    tile_baselines: Annotated[
        bool, typer.Option(help="For clips too long to decode whole")
    ] = False,
    stock_writer: Annotated[
        bool, typer.Option(help="Baselines save with diffusers' own writer")
    ] = False,
    profile: Annotated[bool, typer.Option(help="Print the kernels of the last step")] = False,
    output: Annotated[Path | None, typer.Option(help="Write the figures as JSON lines")] = None,
    field: Annotated[
        list[str] | None, typer.Option(help="A field of every request, as NAME=VALUE")
    ] = None,
) -> None:
    def models_with(own: dict[str, Any]) -> dict[str, Any]:
        entry = {"speed": named(speed) | own} | ({} if published else {"twin": "full"})
        return {case.split(":")[0]: entry for case in cases}

    if (turbo or whole_turbo) and not fast:
        raise typer.BadParameter("`turbo` needs the rows of `fast`")
    groups = ladder(eager, fast, add or [])
    rungs = {name: models_with(own) for group in groups for name, own in group.items()}
    catalogs = {name: Catalog(Settings.model_validate({"models": m})) for name, m in rungs.items()}
    models, catalog = rungs["exact"], catalogs["exact"]
    planned = {case: plan_of(catalog, case, picture, named(field)) for case in cases}
    served: dict[str, Any] = {"exact, over HTTP": models} if http or gpus > 1 else {}
    if gpus > 1:
        process_group = {
            name: entry | {"parallel": degrees(gpus, mode)} for name, entry in models.items()
        }
        Catalog(
            Settings.model_validate({"models": process_group})
        )  # so that a bad degree fails now
        served[f"exact, {gpus} GPUs ({mode}), over HTTP"] = process_group
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    rows: list[Row] = []
    started = time.perf_counter()

    def record(row: Row) -> None:
        rows.append(row)
        print(f"[{time.perf_counter() - started:.0f} s] {row}", flush=True)
        if output:
            figures = asdict(replace(row, timing=replace(row.timing, frames=None)))
            with output.open("a") as file:
                print(json.dumps(figures | {"card": gpu}), file=file)

    for case, (plan, pictures) in planned.items():
        torch.compiler.reset()
        for group in groups:
            own = {name: catalogs[name] for name in group}
            pipeline, made = LocalPipeline(list(own.values())[-1]), dict[str, Row]()
            for row in ours(pipeline, own, case, plan, pictures):
                record(made.setdefault(row.contender, row))
            if profile:
                profile_last_step(pipeline, f"{case}, {row.contender}", plan, pictures)
            for timed in [False] * turbo + [True] * whole_turbo if "fast" in group else ():
                record(fastest := turbo_row(pipeline, made, plan, pictures, timed))
            del pipeline
            contenders.release()
        if baselines:
            how = tile_baselines, baselines == 2, stock_writer
            for row in theirs(catalog, case, plan, pictures, *how):
                record(row)
            if turbo or whole_turbo:
                record(with_cache(rows[-1], fastest))
            contenders.release()
    for contender, entries in served.items():
        torch.compiler.reset()
        contenders.release()
        for case, timing, cold in service.time_requests(entries, planned):
            record(Row(case, contender, timing, cold))
    rows.sort(key=lambda row: (cases.index(row.case), "diffusers" not in row.contender))
    print(f"\n{gpu}, torch {torch.__version__}\n\n{table(rows)}", flush=True)
    if backlog:
        torch.compiler.reset()
        contenders.release()
        last = list(rungs)[-1]
        backlogs = {
            case: time_backlog(rungs[last], *planned[case], backlog, fast) for case in cases
        }
        print(f"\n{backlog_table(rows, last, backlogs)}")


if __name__ == "__main__":
    typer.run(main)
