import json
import random
import zipfile

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from mobilefit import api
from mobilefit.errors import MobilefitError
from mobilefit.importers.loading import load_network
from mobilefit.importers.model_import import import_file
from mobilefit.networks.model import Model
from tests.importers.onnx_models import assert_exports_match, get_op_kinds, make_image


class MixedOpsModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Hardswish(inplace=True))
        self.residual = nn.Sequential(nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=2), nn.SiLU())
        self.half_block = nn.Conv2d(4, 4, 2, padding="same")
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(0.3), nn.Linear(32, 4))
        nn.init.uniform_(self.stem[1].running_var, 0.5, 2)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x), 3, 2, ceil_mode=True)
        y = self.residual(x)
        y += x
        left, right = y.chunk(2, 1)
        x = torch.cat([left, self.half_block(right)], 1)
        x = x.view(x.size(0), 2, 4, 8, 8).transpose(1, 2).contiguous().view(x.size(0), -1, 8, 8)
        x = F.avg_pool2d(F.interpolate(x, scale_factor=2, mode="bilinear"), 3, 2, 1)
        return self.head(x * x.mean((2, 3), keepdim=True).sigmoid())


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    return MixedOpsModule()


@pytest.fixture(scope="module")
def program(module, tmp_path_factory):
    path = tmp_path_factory.mktemp("program") / "mixed_ops.pt2"
    torch.export.save(torch.export.export(module.eval(), (torch.zeros(2, 3, 32, 32),)), path)
    return path


def test_program_import_matches_torch_and_keeps_batch_norm(module, program):
    network = import_file(program)
    assert_exports_match(network, make_image(32), module.eval()(torch.from_numpy(make_image(32))).detach().numpy())
    assert {"BatchNorm", "Dropout", "Shuffle", "Resize"} <= {*get_op_kinds(network)}
    blocks = list(dict.fromkeys(node.block for node in network.graph.nodes[1:]))
    assert blocks[:3] == ["stem", "stage1.block1", "stage1.block2"] and blocks[-1] == "head"


def test_module_export_uses_timm_config_and_restores_training_mode(module, tmp_path, monkeypatch):
    config = {"input_size": (3, 32, 32), "mean": (0.1, 0.2, 0.3), "std": (0.5,) * 3, "crop_pct": 0.9}
    monkeypatch.setattr(module, "pretrained_cfg", config | {"label_names": list("abcd")}, raising=False)
    file = api.export(module.train(), target="host", precision="float32", out=tmp_path).file
    manifest = json.loads(file.with_name("model.json").read_text())
    assert (manifest["preprocess"]["mean"], manifest["labels"]) == ([0.1, 0.2, 0.3], list("abcd"))
    assert module.stem[1].training


def test_module_without_resolution_is_rejected():
    with pytest.raises(MobilefitError, match="resolution"):
        load_network(Model(nn.Linear(3, 3)))


def test_in_place_op_on_view_is_rejected():
    class MutatesView(nn.Module):
        def forward(self, x):
            x = x + 1
            x[:, :1].relu_()
            return x.mean((2, 3))

    with pytest.raises(MobilefitError, match="relu_ on memory that another tensor shares"):
        load_network(Model(MutatesView(), resolution=32))


def test_pickled_weights_are_rejected(program, tmp_path):
    with zipfile.ZipFile(program) as source, zipfile.ZipFile(tmp_path / "pickled.pt2", "w") as output_archive:
        for name in source.namelist():
            output_archive.writestr(name, source.read(name).replace(b'"use_pickle": false', b'"use_pickle": true'))
    with pytest.raises(MobilefitError, match="pickle"):
        import_file(tmp_path / "pickled.pt2")


def test_corrupt_programs_raise_only_mobilefit_error(program, tmp_path):
    rng, rejected_count = random.Random(0), 0
    with zipfile.ZipFile(program) as source:
        entries = {name: source.read(name) for name in source.namelist() if "sample_inputs" not in name}
    for _ in range(60):
        name = rng.choice([name for name in entries if name.endswith(("model.json", "weights_config.json"))])
        parent = value = document = json.loads(entries[name])
        while isinstance(value, dict | list) and value and (value is document or rng.random() < 0.9):
            parent, key = value, rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
            value = parent[key]
        parent[key] = rng.choice([None, -1, 0, 10**12, "x", [], {}])
        with zipfile.ZipFile(tmp_path / "corrupt.pt2", "w") as output_archive:
            for entry_name, content in (entries | {name: json.dumps(document)}).items():
                output_archive.writestr(entry_name, content)
        try:
            import_file(tmp_path / "corrupt.pt2")
        except MobilefitError:
            rejected_count += 1
    assert rejected_count
