"""What a process does when torch cannot use its GPU, and how Serve is asked for several GPUs."""

import os
from unittest.mock import patch

import pytest
import torch

import app
from deployments.replica import prepare_torch
from kinoray.config.settings import Settings
from kinoray.errors import SettingsError
from kinoray.loading.loader import Loader


@pytest.fixture
def build(monkeypatch):
    def build(gpus, **settings):
        monkeypatch.setattr("app.nodes_up", lambda: [{"CPU": 2, "GPU": count} for count in gpus])
        monkeypatch.setattr("app.check_state", lambda _: None)
        monkeypatch.setattr("app.require_shared_state", lambda *_: None)
        return app.build(Settings(**settings))._bound_deployment.init_args

    return build


@pytest.mark.parametrize(
    ("cuda", "said"),
    [("13.0", "driver 580 or later"), ("12.8", "driver 525 or later"), (None, "is a CPU build")],
)
def test_a_replica_refuses_a_gpu_that_torch_cannot_see(build, monkeypatch, cuda, said):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    _, pools, *_ = build([1], models=["demo"], stages={"encoder": {"threads": 1}})
    with pytest.raises(SettingsError, match=f"given a GPU that torch cannot use.*{said}"):
        prepare_torch(pools[0])


@pytest.mark.parametrize(
    ("given", "folder"),
    [
        ({}, "/volume/kernels/cuda"),
        ({"TORCHINDUCTOR_CACHE_DIR": "/shared"}, "/shared/cuda"),
        ({"CUDA_CACHE_PATH": "/own"}, "/own"),
    ],
)
def test_what_cuda_builds_is_kept_with_the_other_kernels(build, monkeypatch, given, folder):
    _, pools, *_ = build([1], models=["demo"], stages={"encoder": {"threads": 1}})
    seen = []
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    monkeypatch.setattr(
        "kinoray.loading.loader.require_gpu", lambda: seen.append(os.environ["CUDA_CACHE_PATH"])
    )
    with patch.dict(os.environ, {"KINORAY_HOME": "/volume"} | given, clear=True):
        prepare_torch(pools[0])
    assert seen == [folder]


@pytest.mark.parametrize(("visible", "warned"), [("0", True), ("", False)])
def test_a_command_says_when_it_leaves_a_gpu_unused(monkeypatch, caplog, visible, warned):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("shutil.which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert Loader.detect().device.type == "cpu"
    assert ("computing on the CPU" in caplog.text) == warned


@pytest.mark.parametrize(("gpus", "bundles"), [([4], [{"GPU": 1}] * 2), ([1, 1, 1], None)])
def test_a_process_group_leaves_pack_scheduling_on(build, gpus, bundles):
    from ray.serve._private.deployment_scheduler import DeploymentSchedulingInfo

    *_, stages = build(gpus, models={"anima": {"parallel": {"ulysses": 2}}})
    configs = {name: each._bound_deployment._replica_config for name, each in stages.items()}
    assert configs["denoiser-anima"].placement_group_bundles == bundles
    for name, config in configs.items():
        as_serve_sees_it = DeploymentSchedulingInfo(
            name,
            None,
            placement_group_bundles=config.placement_group_bundles,
            placement_group_strategy=config.placement_group_strategy,
        )
        assert not as_serve_sees_it.is_non_strict_pack_pg()
