"""Uploaded adapters in real stages."""

import hashlib
import json
import shutil
import threading

import httpx
import numpy as np
import pytest
from kinoray_client import ApiError, Client
from safetensors.numpy import load, load_file, save, save_file

from kinoray.accel.lora import layers
from kinoray.config.catalog import configure
from kinoray.loading.fetch import Fetcher
from kinoray.media.output import read_frames
from kinoray.models import loras
from tests.api.uploads import fitting, halves, send
from tests.support.graph import ONE_THREAD, Graph
from tests.support.inprocess import InProcess

WAN = "tiny-wan-2.2-ti2v-5b"
SHORT = {"seed": 1, "num_frames": 1, "output_format": "png"}


def frames(client, job, folder):
    return read_frames(client.download(client.wait(job, timeout=200), folder / f"{job.id}.zip"))


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def with_text_layers():
    _, text = layers.of_catalog(configure(WAN))
    name = next(name for name in text if name.endswith("_v_weight"))
    more = halves("lora_te_" + name.removesuffix("_weight"), *text[name][:2])
    return save(load(fitting(WAN)) | more)


def test_an_upload_renders_as_the_same_file_in_the_operators_folder_does(tmp_path):
    shared = tmp_path / "shared"
    plain = written(shared / "plain.safetensors", fitting(WAN))
    text = written(shared / "text.safetensors", with_text_layers())
    peft = written(shared / "peft/adapter_model.safetensors", fitting(WAN)).parent
    (peft / "adapter_config.json").write_text('{"lora_alpha": 1, "r": 2}')
    other = written(tmp_path / "other.safetensors", fitting(WAN, seed=1))
    settings = {"models": {WAN: None}, "lora_dir": shared, "api_keys": "a,b"}
    with (
        InProcess(tmp_path, start=False, **settings) as server,
        Client(server.url, "a") as one,
        Client(server.url, "b") as two,
    ):
        own = []
        for path in plain, text, peft:  # Each replaces the last while its job is queued.
            one.upload_lora(path, WAN, "ink")
            own.append(one.submit("a kite", lora=[{"name": "ink"}], **SHORT))
        one.delete_lora("ink")
        two.upload_lora(other, WAN, "ink")
        server.start_runner()
        made = [frames(one, job, tmp_path) for job in own]
        assert "prompt_cache" in one.get(own[2]).raw["take"]["techniques"]

        theirs = two.submit("a kite", lora=[{"name": "ink"}], **SHORT)
        made.append(frames(two, theirs, tmp_path))
        assert "prompt_cache" not in two.get(theirs).raw["take"]["techniques"]
        assert len({each.tobytes() for each in made}) == 4
        for name, uploaded in zip(("plain", "text", "peft"), made, strict=False):
            job = two.submit("a kite", lora=[{"name": name}], **SHORT)
            assert np.array_equal(frames(two, job, tmp_path), uploaded)


def test_a_new_file_is_hashed_while_the_denoiser_works_on_the_job_before(tmp_path, monkeypatch):
    written(tmp_path / "shared/ink.safetensors", fitting(WAN))
    settings = {"models": {WAN: None}, "lora_dir": tmp_path / "shared"}
    with InProcess(tmp_path, start=False, **settings) as server, Client(server.url) as client:
        jobs = [client.submit("a kite", lora=each, **SHORT) for each in ([], [{"name": "ink"}])]
        loras._digest.cache_clear()  # A replica shares no memory with the ingress.
        hashed, digest, overlapped = threading.Event(), hashlib.file_digest, []
        monkeypatch.setattr(hashlib, "file_digest", lambda *given: hashed.set() or digest(*given))
        engine = server.make_stages().workers["denoiser"].engine
        denoise = engine.denoise

        def slow(*given):
            overlapped.append(hashed.wait(30))
            return denoise(*given)

        monkeypatch.setattr(engine, "denoise", slow)
        server.start_runner()
        assert [client.wait(job, timeout=200).status for job in jobs] == ["completed"] * 2
    assert overlapped == [True, True]


def test_an_uploaded_ic_lora_plans_by_its_header(tmp_path):
    model = "tiny-ltx-2"
    content = fitting(model, metadata={"reference_downscale_factor": "2"})
    with InProcess(tmp_path, runner=False, models={model: None}) as server, Client(server.url) as c:
        c.upload_lora(written(tmp_path / "depth.safetensors", content), model)
        picture = {"width": 64, "height": 64, "role": "reference"}
        plan = c.validate("a kite", lora=[{"name": "depth"}], assume_inputs=[picture])
    assert plan["parameters"]["extra_params"]["reference_downscale_factor"] == 2


@pytest.mark.slow
def test_weights_of_another_size_are_checked_by_their_own_layers_once_they_have_run(tmp_path):
    source = configure(WAN).weights
    weights = shutil.copytree(Fetcher().locate(source), tmp_path / "weights")
    config = json.loads((weights / "transformer/config.json").read_text())
    count, tensors = config["num_layers"], {}
    for file in (weights / "transformer").glob("*.safetensors*"):
        tensors |= load_file(file) if file.suffix == ".safetensors" else {}
        file.unlink()
    first = {name: each for name, each in tensors.items() if name.startswith("blocks.0.")}
    tensors |= {name.replace(".0.", f".{count}.", 1): each for name, each in first.items()}
    save_file(tensors, weights / "transformer/diffusion_pytorch_model.safetensors")
    (weights / "transformer/config.json").write_text(json.dumps(config | {"num_layers": count + 1}))
    width = len(tensors["blocks.0.attn1.to_v.weight"])
    fits, beyond = (
        written(
            tmp_path / f"n{n}.safetensors", save(halves(f"blocks.{n}.attn1.to_v", width, width))
        )
        for n in (count, count + 1)
    )
    models = {"deeper": {"base": WAN, "weights": str(weights)}}
    with InProcess(tmp_path, models=models) as server, Client(server.url) as client:
        with pytest.raises(ApiError, match="run one job on it first"):
            client.upload_lora(fits, "deeper")
        bare = frames(client, client.submit("a kite", **SHORT), tmp_path)
        with pytest.raises(ApiError, match=r"matches no layer of this model$"):
            client.upload_lora(beyond, "deeper")
        job = client.submit("a kite", lora=[client.upload_lora(fits, "deeper")["name"]], **SHORT)
        assert not np.array_equal(frames(client, job, tmp_path), bare)


@pytest.mark.slow
def test_every_rank_and_the_encoder_read_an_upload_from_a_bucket(tmp_path, s3_url, rewriter):
    written(tmp_path / "shared/same.safetensors", with_text_layers())
    settings = {
        "models": {WAN: {"parallel": {"ulysses": 2}}},
        "stages": ONE_THREAD,
        "storage_url": s3_url,
        "lora_dir": str(tmp_path / "shared"),
        "rewriting": rewriter.settings,
    }
    with Graph(tmp_path, settings) as graph, Client(graph.url) as client:
        with httpx.Client(base_url=graph.url, trust_env=False) as http:
            assert send(http, "ink", with_text_layers(), WAN).status_code == 200
        job = client.submit("a kite", lora=[{"name": "ink"}], rewrite_prompt=True, **SHORT)
        made = frames(client, job, tmp_path)
        done = client.get(job).raw
        assert "parallel_ulysses_2" in done["take"]["techniques"]
        same = client.submit(done["revised_prompt"], lora=[{"name": "same"}], **SHORT)
        assert np.array_equal(frames(client, same, tmp_path), made)
