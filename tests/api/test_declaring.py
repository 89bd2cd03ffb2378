"""What a new field or a new use of an input costs, shown on a copy of the package."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kinoray.jobs.admission import fingerprint
from kinoray.jobs.record import Submission
from kinoray.models.request import Input, PictureInfo, Plan, Request
from tests.api.harness import I2V, T2V, data_url, fault, picture
from tests.jobs.kit import submission

ROOT = Path(__file__).parents[2]
GRAIN = '"Film grain", "Grain to add", 0.0, short="grain", only="video"'
ADDED = [
    ('as they are."""\n', f"    film_grain: Fraction = declare({GRAIN})\n"),
    ('refuses them."""\n', '    sway: Count | None = declare("Sway", "Camera")\n'),
    ("\nINPUTS = {", '"character": (_place("reference"), "A face"),'),
]
DOORS = ["http", "client", "command line", "shot list", "remix"]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("declared")
    unused = shutil.ignore_patterns("__pycache__", "*.safetensors")
    shutil.copytree(ROOT / "kinoray", folder / "kinoray", ignore=unused)
    shutil.copytree(
        ROOT / "clients/python/kinoray_client", folder / "kinoray_client", ignore=unused
    )
    sources = [*folder.glob("kinoray/models/*.py"), *folder.glob("kinoray_client/**/*.py")]
    for after, text in ADDED:
        [file] = (each for each in sources if after in each.read_text())
        file.write_text(file.read_text().replace(after, after + text))
    path = os.pathsep.join(map(str, (folder, ROOT)))
    command = [sys.executable, "-P", Path(__file__).with_name("doors.py")]
    env = os.environ | {"PYTHONPATH": path}
    write = "from scripts.reference import declared; print(declared())"  # as `make reference` does
    schemas = subprocess.check_output([sys.executable, "-P", "-c", write], env=env)
    (folder / "kinoray_client/cli/declared.json").write_bytes(schemas)
    return json.loads(subprocess.check_output(command, cwd=folder, env=env))


@pytest.mark.parametrize("door", DOORS)
def test_a_declared_field_reaches_the_stored_plan(seen, door):
    assert (seen["plans"][door]["film_grain"], seen["plans"][door]["sway"]) == (0.25, 3)


def test_its_default_its_bounds_and_its_models_hold(seen):
    assert (seen["left out"]["film_grain"], seen["left out"]["sway"]) == (0, 2)
    assert seen["refused"] == ["film_grain", "film_grain", "sway"]
    assert seen["fault"].startswith("row 2, column `grain`") and "equal to 1" in seen["fault"]


def test_the_help_the_page_and_openapi_describe_it(seen):
    assert "--film-grain, --grain NUMBER Grain to add" in seen["help"]
    shown = {"title": "Film grain", "description": "Grain to add", "minimum": 0, "maximum": 1}
    for fields in (seen["page"][T2V], seen["openapi"]):
        assert fields["film_grain"].items() >= shown.items() and "sway" in fields
    assert not {"film_grain", "sway"} & seen["page"]["tiny-anima"].keys()


def test_an_input_keeps_its_role_through_every_door(seen):
    face = {"kind": "picture", "role": "reference", "position": 0}
    stored = [(seen["plans"][door]["inputs"], seen["plans"][door]["positions"]) for door in DOORS]
    assert stored == [([face], [])] * len(DOORS) and seen["files"] == [True] * len(DOORS)


def test_inputs_are_another_way_to_send_keyframes(api):
    sent = {"kind": "picture", "role": "keyframe", "url": data_url(picture())}
    job = api.create(inputs=[sent])
    assert (job["model"], api.store.get(job["id"]).plan.inputs) == (I2V, (Input(),))
    assert fault(api.post(inputs=[sent | {"kind": "smell"}]))["param"] == "inputs.kind"
    assert fault(api.post(inputs=[sent], image_reference=sent["url"]))["param"] == "inputs"


def test_pictures_are_given_and_stored_as_the_first_release_had_them():
    sizes = [{"width": 96, "height": 64, "position": at} for at in (0, 1)]
    request = Request(prompt="a kite", seed=1, pictures=sizes)
    assert request.inputs == request.pictures == tuple(PictureInfo(**each) for each in sizes)
    assert request.model_dump(mode="json", exclude_unset=True)["pictures"] == sizes
    assert request.model_copy(update={"pictures": ()}).inputs == ()
    plan = submission(plan={"positions": (0, 1)}).plan
    assert plan.inputs == (Input(position=0), Input(position=1))
    assert plan.model_dump()["positions"] == (0, 1) and "inputs" not in plan.model_dump()
    assert Plan.model_validate_json(plan.model_dump_json()) == plan
    assert plan.model_copy(update={"positions": (0.5,)}).positions == (0.5,)
    # The release's own figure. With another, a repeated Idempotency-Key would be a conflict.
    mark = fingerprint(Submission(owner="", request=request, plan=plan, pictures=(b"a", b"b")))
    assert mark == "59b5bef82218752b8701a42566988f23a706e7b0e9b01bde976bead8e564054c"
