"""A model's own adapters and a request's, on weights in every form and place."""

import pytest
import torch
from safetensors.torch import load_file

from kinoray.accel.layout import Layout
from kinoray.accel.lora.file import Change
from kinoray.accel.lora.patches import Patch
from kinoray.accel.memory import lending
from kinoray.accel.memory.arbiter import Gpu
from kinoray.accel.memory.fit import GIB
from kinoray.accel.quant import fp8
from kinoray.engine import adapters as lora
from kinoray.errors import LoadError
from kinoray.loading.loader import Loader
from kinoray.models.request import Lora, Request
from tests.accel.quant.test_fp8 import quantised, values
from tests.support.files import save, scaled_fp8
from tests.support.memory import INK, error, gguf_model, on_gpu, transformers, write_ink
from tests.support.twins import ROUNDING, Model

NAME = "anisora-v1"
SHORT = {"num_inference_steps": 2, "num_frames": 1}
FORMS = {
    "plain": {},
    "offload": {"offload": "layers"},
    "fp8": {"fp8": True},
    "gguf": {},
    "gguf offload": {"offload": "layers"},
    "file": {},
    "file fp8_after": {"fp8_after": 0.5},
}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    """`ink` for the transformer, and that transformer as a scaled FP8 file and as its values."""
    folder = tmp_path_factory.mktemp("adapters")
    write_ink(tiny(NAME), folder)
    stored, _, held = scaled_fp8(tiny(NAME).denoiser.transformer.state_dict(), "comfy")
    (folder / ".weights").mkdir()
    save(stored, folder / ".weights/fp8.safetensors")
    save(held, folder / ".weights/values.safetensors")
    return folder


@pytest.fixture
def build(tiny, folder, tmp_path, monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(fp8, "is_native", lambda device: True)

    def get(form, compile=None, **entry):
        entry |= {"lora_dir": folder, "speed": FORMS[form] | {"compile": compile}}
        if "gguf" in form:
            return gguf_model(tiny(NAME), tmp_path, **entry)
        if "file" in form:
            entry.setdefault("transformer", str(folder / ".weights/fp8.safetensors"))
        return Model(f"tiny-{NAME}", **entry)

    return get


def own(folder, name="ink", **more):
    return {"adapters": [{"weights": str(folder / f"{name}.safetensors"), **more}]}


def bytes_of(model):
    [network] = transformers(model)
    tensors = [*network.parameters(), *network.buffers()]
    return [tensor.cpu().contiguous().view(torch.uint8).numpy().tobytes() for tensor in tensors]


@pytest.mark.parametrize("form", FORMS)
def test_a_models_adapter_gives_what_a_requests_does_and_none_compiles(
    build, folder, form, compiler
):
    plain, tuned = build(form, compile=True), build(form, **own(folder))
    base, before = plain.latents(**SHORT), bytes_of(plain)
    graphs, inked = len(compiler), plain.latents(**SHORT, **INK)
    assert bytes_of(plain) == before
    assert error(plain.latents(**SHORT), base) == 0
    assert len(compiler) == graphs > 0
    assert ("fp8_weights" in plain.denoiser.techniques) == ("file" in form)

    # Only `speed.fp8` rounds otherwise when it merges.
    allowed = error(base, inked) / 5 if form == "fp8" else ROUNDING
    assert error(first := tuned.latents(**SHORT), inked) < allowed < error(base, inked) / 4
    undone = tuned.latents(**SHORT, lora=[{"name": "ink", "scale": -1}])
    assert error(undone, base) < (error(base, inked) / 5 if "fp8" in form else ROUNDING)
    assert error(tuned.latents(**SHORT), first) == 0
    carried = [each._carried for each in tuned.denoiser.memory.networks.values()]
    kept = [tensor for each in carried for tensors in each.values() for tensor in tensors]
    assert bool(kept) == ("gguf" in form or "file" in form)


def test_an_fp8_file_takes_adapters_with_no_more_than_rounding(build, folder):
    widened = build("file", transformer=str(folder / ".weights/values.safetensors"))
    truth = widened.latents(**SHORT, **INK)
    assert error(build("file").latents(**SHORT, **INK), truth) < ROUNDING
    late = build("file fp8_after").latents(**SHORT, **INK)
    assert ROUNDING < error(late, truth) < error(widened.latents(**SHORT), truth) / 4


@pytest.mark.parametrize("form", ["gguf offload", "file", "fp8"])
def test_dora_reads_the_values_of_quantised_weights(build, folder, form):
    tensors = load_file(folder / "ink.safetensors")
    for name in [name for name in tensors if name.endswith(".lora_B.weight")]:
        lengths = torch.linspace(1, 4, len(tensors[name]))
        tensors[name.replace("lora_B.weight", "lora_magnitude_vector")] = lengths
    save(tensors, folder / "dora.safetensors")
    plain, dora = build("plain"), {"lora": [{"name": "dora"}]}
    truth = plain.latents(**SHORT, **dora)
    allowed = error(plain.latents(**SHORT, **INK), truth) / 4
    assert error(build(form).latents(**SHORT, **dora), truth) < allowed
    assert error(build(form, **own(folder, "dora")).latents(**SHORT), truth) < allowed


@pytest.mark.parametrize("size", [1 / 200, 1, 1000])
def test_a_low_rank_change_of_any_size_arrives_in_8_bits(size):
    layer, _ = quantised(512, 512)
    layer.weight[0], layer.scale[0, 0] = 0, 1e-12 / fp8.LARGEST  # a row of zeros
    before, up, down = values(layer), torch.randn(512, 4), torch.randn(4, 512) / 2
    scale = size * float(before.std())
    weight, scales = fp8.adapted(layer.weight, layer.scale, [Patch(Change("", up, down, scale))])
    moved, delta = weight.float() * scales.t() - before, scale * up @ down
    assert (moved * delta).sum() / delta.square().sum() == pytest.approx(1, abs=0.05)
    assert error(moved + before, delta + before) < min(0.06, 0.35 * size**0.5)
    assert error(moved[0], delta[0]) < 0.1


@pytest.mark.cuda
@pytest.mark.parametrize(("rows", "columns", "rank"), [(48, 208, 4), (512, 512, 100)])
def test_the_gpus_kernel_adapts_8_bits_as_the_cpu_does(rows, columns, rank):
    weight, scale = fp8.quantise(torch.randn(rows, columns))
    given = weight, scale.t(), torch.randn(rows, rank), torch.randn(rank, columns) / rank

    def adapted(weight, scale, up, down):
        weight, scale = fp8.adapted(weight, scale, [Patch(Change("", up, down, 0.5))])
        return (weight.float() * scale.t()).cpu()

    on_gpu, on_cpu = adapted(*(each.cuda() for each in given)), adapted(*given)
    assert (on_gpu == on_cpu).float().mean() > 0.98 and error(on_gpu, on_cpu) < 0.01


def test_a_models_adapters_reach_their_expert_warn_each_job_and_must_fit(tiny, tmp_path):
    name, fields = "wan-2.2-t2v-a14b", SHORT | {"boundary_ratio": 0.99}
    write_ink(tiny(name), tmp_path)
    ink = load_file(tmp_path / "ink.safetensors")
    text = tiny(name).pipeline.encoder.load(f"tiny-{name}").umt5.shared.weight
    more = {"img_emb.proj.0.diff": torch.ones(3), "lora_te_shared.diff": text.roll(1, 0)}
    save(ink | more, tmp_path / "more.safetensors")
    tuned = Model(f"tiny-{name}", **own(tmp_path, "more", expert="low", scale=0.5))
    asked = Model(f"tiny-{name}", lora_dir=tmp_path)
    low, high = ([{"name": "more", "expert": each, "scale": 0.5}] for each in ("low", "high"))
    assert error(tuned.latents(**fields), asked.latents(**fields, lora=low)) == 0
    assert error(tuned.latents(**fields), asked.latents(**fields, lora=high)) > 0.01
    for take in "ab":
        [warning] = tuned.pipeline.render(*tuned.plan(**fields), tmp_path / take).warnings
        assert "`more`" in warning and "img_emb.proj.0" in warning

    for engine, layer in (("denoiser", "blocks.0.nothing"), ("encoder", "lora_te_nothing")):
        save(ink | {f"{layer}.diff": torch.ones(3)}, tmp_path / "bad.safetensors")
        pipeline = Model(f"tiny-{name}", **own(tmp_path, "bad")).pipeline
        with pytest.raises(
            LoadError, match=f"cannot load its {engine}.*`{layer}.weight` matches no"
        ):
            getattr(pipeline, engine).load(f"tiny-{name}")


def test_an_encoder_that_models_share_keeps_nothing_of_one_models_adapter(tiny, tmp_path):
    from kinoray.config.catalog import Catalog
    from kinoray.config.settings import Settings
    from kinoray.engine.encoder import EncoderEngine

    table = tiny("anima").pipeline.encoder.load("tiny-anima").qwen.embed_tokens.weight
    save({"lora_te_embed_tokens.diff": table.roll(1, 0)}, tmp_path / "ink.safetensors")
    models = {"tiny-anima": {}, "tuned": {"base": "tiny-anima", **own(tmp_path)}}
    engine = EncoderEngine(catalog := Catalog(Settings(models=models)))
    assert engine.load("tuned").qwen is engine.load("tiny-anima").qwen
    tuned, plain = (catalog.plan(Request(prompt="a kite", model=n)) for n in reversed(models))
    truth = tiny("anima").pipeline.encoder.encode(plain, []).value.prompts[0].states
    assert error(engine.encode(tuned, []).value.prompts[0].states, truth) > 0.1
    assert error(engine.encode(plain, []).value.prompts[0].states, truth) == 0


def test_copies_are_kept_where_the_gpu_has_room_and_factors_are_counted(
    folder, tmp_path, monkeypatch
):
    made, patched = [], lending.patched
    monkeypatch.setattr(lending, "patched", lambda *given: made.append(1) or patched(*given))
    results, counts = [], []
    for size in (80 * GIB, 1):
        speed = {"offload": "none", "vae_tiling": False, "compile": False}
        model = on_gpu(NAME, Gpu(tmp_path / str(size), size, 0), lora_dir=folder, speed=speed)
        model.latents(**SHORT)
        stage, weights = model.denoiser, model.denoiser.memory.weight_bytes
        plan = model.plan(**SHORT, **INK)[0]
        expected = model.pipeline.denoiser._expect(stage, plan, 1) - stage.expect(plan)
        results.append(model.latents(**SHORT, **INK))
        counts.append(len(made) - sum(counts))
        factors = stage.memory.weight_bytes - weights
        assert 0 < factors <= (folder / "ink.safetensors").stat().st_size < expected
        model.latents(**SHORT)
        assert stage.memory.weight_bytes == weights
    assert error(*results) == 0
    layers = stage.transformer.config.num_layers
    assert counts == [2 * layers, 3 * layers]  # Biases once, and weights once or for each step.


def test_weights_that_are_parked_in_the_middle_of_a_call_do_not_keep_its_adapter(build):
    model = build("plain")

    def park(_=None):
        for managed in model.denoiser.memory.networks.values():
            managed.leave()
            managed.arrive()

    base, inked = model.latents(**SHORT), model.latents(**SHORT, **INK)
    park()
    assert error(model.latents(park, **SHORT, **INK), inked) == 0
    park()
    assert error(model.latents(**SHORT), base) == 0


def test_adapters_work_on_a_network_outside_any_stage(tmp_path):
    network = torch.nn.Sequential(torch.nn.Linear(4, 4)).requires_grad_(False)
    save({"0.diff": (delta := torch.randn(4, 4))}, file := tmp_path / "ink.safetensors")
    adapters = lora.Adapters(Loader(torch.device("cpu"), torch.float32))
    adapters.register(network, Layout(blocks=()))
    base = network(x := torch.randn(3, 4))
    adapters.use([(file, Lora(name="ink"))])
    adapters.add(file, Lora(name="ink", scale=2))
    torch.testing.assert_close(network(x), base + 3 * x @ delta.T)
    adapters.use([])
    assert torch.equal(network(x), base)


def test_large_factors_stay_off_the_gpu_under_offload(build, folder, monkeypatch):
    truth = build("plain").latents(**SHORT, **INK)
    monkeypatch.setattr(lora, "LARGE_BYTES", 0)
    model = build("offload")
    weights = model.denoiser.memory.weight_bytes
    assert error(model.latents(**SHORT, **INK), truth) < ROUNDING
    assert model.denoiser.memory.weight_bytes == weights


@pytest.mark.cuda
@pytest.mark.parametrize("form", FORMS)
def test_on_a_gpu_no_adapter_compiles_or_leaves_a_trace(build, folder, form):
    torch.compiler.reset()
    model, eager = build(form), build(form, compile=False)
    base = model.latents(**SHORT)
    with torch.compiler.set_stance("fail_on_recompile"):
        inked = model.latents(**SHORT, **INK)
        assert error(model.latents(**SHORT), base) == 0
        assert error(model.latents(**SHORT, **INK), inked) == 0
    assert "compile" in model.denoiser.techniques
    allowed = error(base, inked) / 4
    assert error(eager.latents(**SHORT, **INK), inked) < allowed
    assert error(build(form, **own(folder)).latents(**SHORT), inked) < allowed


@pytest.mark.cuda
@pytest.mark.parametrize("speed", [{}, {"fp8": True}], ids=["16 bits", "8 bits"])
def test_a_cuda_graph_replays_the_making_of_adapted_weights(tiny, tmp_path, monkeypatch, speed):
    from kinoray.accel.memory.stage import StageMemory

    write_ink(tiny("anima"), tmp_path)
    fields = {"num_inference_steps": 6}
    graphed, plain = (
        Model("tiny-anima", lora_dir=tmp_path, speed=speed | {"cuda_graphs": graphs})
        for graphs in (True, False)
    )
    base, truth = graphed.latents(**fields), plain.latents(**fields, **INK)
    assert error(graphed.latents(**fields, **INK), truth) == 0
    monkeypatch.setattr(StageMemory, "vacant", lambda *_: 0)
    assert error(graphed.latents(**fields, **INK), truth) == 0 < error(base, truth)
    assert error(graphed.latents(**fields), base) == 0
