"""The manifests, recipes and examples are valid, and the manual names every setting."""

import os
import re
from importlib.util import find_spec

import pytest
import yaml

from ckptscope.serving import config
from support.standin import ROOT

PAGES = [ROOT / "docs" / "serving.md", ROOT / "docs" / "guides" / "engines.md"]


def load(folder, text):
    (folder / "models.yaml").write_text(text)
    return config.load(folder / "models.yaml")


@pytest.mark.skipif(
    not (find_spec("kubernetes_validate") or os.getenv("CI")), reason="needs kubernetes-validate"
)
@pytest.mark.parametrize("name", ["deployment", "kuberay"])
def test_a_manifest_fits_the_schemas_and_its_models_file(name, tmp_path):
    from kubernetes_validate import ValidationError, validate

    text = (ROOT / "examples" / "kubernetes" / f"{name}.yaml").read_text()
    models, workload, service = yaml.safe_load_all(text)
    others, spec = [workload], workload["spec"]
    if name == "kuberay":
        spec, workers = spec["headGroupSpec"], spec["workerGroupSpecs"]
        head = {"apiVersion": "v1", "kind": "PodTemplate"}
        others = [head | {"template": group["template"]} for group in (spec, *workers)]
    for document in (models, service, *others):
        validate(document, "1.33", strict=True)

    settings, pod = load(tmp_path, models["data"]["models.yaml"]), spec["template"]
    gateway = pod["spec"]["containers"][-1]
    assert gateway["ports"][0]["containerPort"] == settings.listen[1]
    assert gateway["env"][0]["name"] == config.KEY_VARIABLE
    assert pod["spec"]["terminationGracePeriodSeconds"] > settings.drain + 10
    assert service["spec"]["selector"] == pod["metadata"]["labels"]

    gateway["livenessProbe"]["httpget"] = {}
    with pytest.raises(ValidationError):
        validate(others[0], "1.33", strict=True)


def test_every_recipe_loads(tmp_path):
    blocks = [b for page in PAGES for b in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.S)]
    assert len([load(tmp_path, block) for block in blocks]) >= 5


def test_the_manual_names_every_setting():
    schema = config.json_schema()
    names = {*schema["properties"], *schema["$defs"]["Model"]["properties"]}
    assert len(names) > 40
    assert names <= {*re.findall(r"`(\w+)`", (ROOT / "docs" / "settings.md").read_text())}


def test_the_example_without_a_gpu(serve):
    example = yaml.safe_load((ROOT / "examples" / "no-gpu.yaml").read_text())
    gateway = serve(example["models"], defaults=example["defaults"] | {"cwd": str(ROOT)})
    assert gateway.ask("/upstream/docs/serving.md") == PAGES[0].read_bytes()
    with gateway.open("/upstream/docs/guides?q") as redirect:
        assert redirect.headers["Location"] == "/upstream/docs/guides/?q"
