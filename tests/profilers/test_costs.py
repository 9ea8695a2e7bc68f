import json
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from random import Random

import numpy as np
import pytest

from mobilefit.errors import MobilefitError
from mobilefit.export.lowering import LOWERING_VERSION, Lowering, create_lowering, lower_graph
from mobilefit.networks.architecture import Architecture, Head
from mobilefit.networks.blocks import ConvBlock, InvertedResidual
from mobilefit.networks.channels import find_channel_groups, resize_channels
from mobilefit.networks.ops import Depthwise
from mobilefit.networks.zoo import MOBILENETS, ZOO
from mobilefit.profilers import costs
from mobilefit.profilers.devices import DeviceError
from mobilefit.profilers.tables import samples, store
from mobilefit.profilers.tables.profiling import SamplingPlan
from mobilefit.profilers.tables.seeded_samples import Sample, draw_networks
from mobilefit.profilers.tables.table import load_table, save_table
from mobilefit.profilers.targets import find_target
from tests.profilers.fake_phone import PIXEL1, UNCACHED_CONFIG, FakePhone, attach_phone, compute_true_ms, detach_phone

INT8 = Lowering("tflite", "int8")
V2 = ZOO["mobilenet_v2"].architecture.build(160, 10)
LARGE_KERNEL_GRAPH = Architecture(
    ConvBlock(16, "relu", 3, 2), ((InvertedResidual(16, 64, 9, 1, "relu"),),), Head()
).build(64)
SMALL_CONFIG = replace(UNCACHED_CONFIG, network_plan=SamplingPlan(network_count=20, stack_count=0, variant_count=20))
CHILD_COMMAND = [sys.executable, Path(__file__).with_name("costs_subprocess.py")]


def profile_phone(graphs=(), config=UNCACHED_CONFIG, precision="int8") -> costs.ProfileResult:
    return costs.profile_target(PIXEL1, "tflite", precision, graphs, config=config)


def load_phone_model(config=UNCACHED_CONFIG) -> costs.CostModel:
    return costs.load_cost_model(PIXEL1, "tflite", "int8", config)


def resolve_phone_model(graphs, config=UNCACHED_CONFIG, format="tflite", precision="int8") -> costs.CostModel:
    return costs.resolve_cost_model(PIXEL1, format, precision, graphs, config)


@pytest.fixture
def phone(monkeypatch, tmp_path):
    return attach_phone(monkeypatch, tmp_path / "home")


@pytest.fixture(scope="module")
def v2_table_path(tmp_path_factory):
    """The table that `fit` builds for MobileNetV2."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        attach_phone(monkeypatch, tmp_path_factory.mktemp("home"))
        return Path(profile_phone([V2]).path)


@pytest.fixture
def table_path(phone, v2_table_path):
    path = store.get_table_path(PIXEL1, "tflite", "int8", phone.conditions)
    path.parent.mkdir(parents=True)
    path.write_bytes(v2_table_path.read_bytes())
    return path


def test_zoo_table_predicts_unseen_networks_under_drift_with_bounded_device_runs(phone: FakePhone):
    # A step up, a ramp down and a step up. Then a further 30% after profiling.
    phone.runner.get_slowdown = lambda index: np.interp(
        index, [300, 301, 700, 1100, 1300, 1301], [1, 1.3, 1.3, 1, 1, 1.3]
    )
    result = profile_phone()
    assert json.loads(json.dumps(asdict(result)))["held_out"]["percent_within_5"] == 100
    assert 1301 < result.device_runs == phone.run_count < 1800
    assert profile_phone().device_runs == result.device_runs
    phone.runner.get_slowdown = lambda index: 1.69
    model = load_phone_model()
    for name in MOBILENETS:
        lowered = lower_graph(ZOO[name].architecture.scale_width(0.6).build(108, 7), replace(INT8, gate="depthwise"))
        assert model.predict_ms(lowered) == pytest.approx(1.69 * compute_true_ms(lowered), rel=0.02)
    for entry in ZOO.values():
        lowered = samples.lower_without_weights(entry.architecture.build(), INT8)
        assert model.predict_ms(lowered) == pytest.approx(1.69 * compute_true_ms(lowered), rel=0.1)


def test_predictions_preserve_channel_tile_steps(table_path):
    model, lowered = load_phone_model(), lower_graph(V2, INT8)
    group = next(group for group in find_channel_groups(lowered) if group.name == "stage5.block2.expand")
    ms = {width: model.predict_node_ms(resize_channels(lowered, {group: width}))[group.name] for width in (32, 40, 48)}
    assert ms[48] - ms[40] < 0.25 * (ms[40] - ms[32])


def test_predictions_are_accurate_at_minimum_widths(table_path):
    model, lowered = load_phone_model(), lower_graph(V2, INT8)
    narrowest = resize_channels(lowered, dict.fromkeys(find_channel_groups(lowered), 8))
    node_ms, estimate = model.predict_node_ms(narrowest), model.estimate_latency(narrowest)
    assert min(node_ms.values()) > 0
    assert sum(node_ms.values()) == pytest.approx(estimate.ms)
    assert estimate.ms == pytest.approx(compute_true_ms(narrowest), rel=0.05)
    assert estimate.source == "table"
    assert estimate.interval_ms[0] < estimate.ms < estimate.interval_ms[1]


def test_single_network_table_predicts_every_mobilenet(table_path):
    model = load_phone_model()
    for name in MOBILENETS:
        lowered = lower_graph(ZOO[name].architecture.build(), INT8)
        assert model.predict_ms(lowered) == pytest.approx(compute_true_ms(lowered), rel=0.05)


def test_missing_kernel_raises_until_profiled(table_path):
    lowered = lower_graph(LARGE_KERNEL_GRAPH, INT8)
    with pytest.raises(costs.MissingKernel, match="depthwise k9 s1"):
        load_phone_model().predict_ms(lowered)
    model = resolve_phone_model([LARGE_KERNEL_GRAPH], SMALL_CONFIG)
    assert model.predict_ms(lowered) == pytest.approx(compute_true_ms(lowered), rel=0.03)


def test_profile_retimes_outliers_until_convergence(phone: FakePhone):
    random = Random(0)
    phone.get_model_slowdown = lambda lowered, lowering: (
        1.4 if phone.round_trip_count < 7 and random.random() < 0.45 else 1
    )
    assert profile_phone([V2]).held_out.percent_within_5 > 95


def test_complete_table_times_five_networks_to_rescale(table_path, phone, v2_table_path):
    model = resolve_phone_model([V2])
    assert phone.timed_model_count == 5
    assert not any("Rescaled" in note for note in model.notes)
    assert table_path.read_bytes() == v2_table_path.read_bytes()


def test_profile_retimes_entries_slowed_by_interference(phone):
    timed_graphs = []

    def get_initial_interference(lowered, lowering):
        timed_graphs.append(lowered)
        return 1.6 if len(timed_graphs) % 9 == 0 and 10 < len(timed_graphs) < 150 else 1

    phone.get_model_slowdown = get_initial_interference
    table = load_table(Path(profile_phone([V2]).path))
    assert sum(max(entry.rounds_ms) > 1.5 * entry.latency_ms for entry in table.entries.values()) == 15


@pytest.mark.parametrize("slowdown", [1.3, 1 / 1.3])
def test_table_is_rescaled_only_while_the_device_is_attached(table_path, phone, monkeypatch, slowdown):
    phone.runner.get_slowdown, lowered = lambda index: slowdown, lower_graph(V2, INT8)
    model = load_phone_model()
    assert model.predict_ms(lowered) == pytest.approx(slowdown * compute_true_ms(lowered), rel=0.02)
    assert model.notes[-1].startswith(f"Rescaled by {slowdown:.2f}")
    detach_phone(monkeypatch)
    model = load_phone_model()
    assert model.predict_ms(lowered) == pytest.approx(compute_true_ms(lowered), rel=0.02)


def test_rescaling_is_cached_between_requests(table_path, phone):
    load_phone_model()
    load_phone_model(replace(UNCACHED_CONFIG, slowdown_cache_ttl_s=600))
    assert phone.timed_model_count == 5


def test_rescaling_is_skipped_for_different_conditions(table_path, phone: FakePhone):
    phone.conditions = replace(phone.conditions, runtime_version="2.2")
    assert load_phone_model().source == "table"
    assert phone.run_count == 0


def test_rescaling_is_skipped_with_a_warning_on_device_error(table_path, phone, capsys):
    def raise_device_error(index):
        raise DeviceError("The connection was lost.")

    phone.runner.get_slowdown, lowered = raise_device_error, lower_graph(V2, INT8)
    model = load_phone_model()
    assert model.predict_ms(lowered) == pytest.approx(compute_true_ms(lowered), rel=0.02)
    assert "Not rescaling the latency table" in capsys.readouterr().err


def assert_uniform_speed(path, slowdown=1):
    """The entries at `path` for both V2 and LARGE_KERNEL_GRAPH have `slowdown` times their true latency."""
    graphs = [*samples.build_extreme_variants(V2, INT8), *samples.build_extreme_variants(LARGE_KERNEL_GRAPH, INT8)]
    expected_samples = [*draw_networks(20, INT8), *(Sample.from_graph("network", graph) for graph in graphs)]
    entries = load_table(path).entries
    for sample in expected_samples:
        assert entries[sample.key].latency_ms == pytest.approx(slowdown * compute_true_ms(sample.lowered), rel=0.01)


@pytest.mark.parametrize("format_version", [1, 2])
def test_profile_extends_a_table_at_a_different_speed(table_path, phone, format_version):
    fields = json.loads(table_path.read_text()) | {"format_version": format_version}
    if format_version == 1:
        for entry in fields["entries"]:
            del entry["slowdowns"]
    table_path.write_text(json.dumps(fields))
    # The models slow down more than the reference does.
    phone.runner.get_slowdown, phone.get_model_slowdown = lambda index: 1.2, lambda lowered, lowering: 1.1
    model, lowered = resolve_phone_model([LARGE_KERNEL_GRAPH], SMALL_CONFIG), lower_graph(LARGE_KERNEL_GRAPH, INT8)
    assert model.predict_ms(lowered) == pytest.approx(1.32 * compute_true_ms(lowered), rel=0.03)
    assert_uniform_speed(table_path)


def test_merge_table_converts_to_the_stored_speed(table_path, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        attach_phone(patch, tmp_path / "other").runner.get_slowdown = lambda index: 1.3
        other_path = Path(profile_phone([LARGE_KERNEL_GRAPH], SMALL_CONFIG).path)
    costs.merge_table(PIXEL1, other_path)
    assert_uniform_speed(table_path)


def test_profile_resumes_at_a_different_speed(phone):
    def interrupt_at_round_60(index):
        if index == 60:
            raise KeyboardInterrupt
        return 1

    config = replace(SMALL_CONFIG, batch_size=8)
    phone.runner.get_slowdown, graphs = interrupt_at_round_60, [V2, LARGE_KERNEL_GRAPH]
    with pytest.raises(KeyboardInterrupt):
        profile_phone(graphs, config)
    assert store.find_table(PIXEL1, "tflite", "int8") == (None, [])
    phone.runner.get_slowdown = lambda index: 1.3
    # Most entries were timed at the lower speed, so the table is stored at that one.
    assert_uniform_speed(Path(profile_phone(graphs, config).path), slowdown=1.3)


def test_profile_calibrates_networks_that_slow_down_less_than_the_reference(phone: FakePhone):
    config = replace(SMALL_CONFIG, batch_size=8, max_outlier_retimings=0)
    phone.runner.get_slowdown = lambda index: 1.5 if phone.round_trip_count > 5 else 1
    phone.get_model_slowdown = lambda lowered, lowering: 0.8 if phone.round_trip_count > 5 else 1
    assert_uniform_speed(Path(profile_phone([V2, LARGE_KERNEL_GRAPH], config).path))


def add_noise(phone):
    """Noise that does not affect the reference model."""
    random = Random(0)
    phone.get_model_slowdown = lambda lowered, lowering: (
        random.uniform(1, 1.5) * (2 if lowering.activations == "uint8" else 1)
    )


def test_unsteady_table_is_used_with_a_warning_but_not_stored(phone, tmp_path, capsys):
    add_noise(phone)
    model = resolve_phone_model([V2], SMALL_CONFIG, "onnx")
    lowering = costs.get_fastest_lowering(PIXEL1, "onnx", "int8")
    estimate = model.estimate_latency(lowered := lower_graph(V2, lowering))
    assert lowering.activations == "int8"
    assert estimate.interval_ms[0] < 1.25 * compute_true_ms(lowered) < estimate.interval_ms[1]
    assert "unsteady" in model.notes[-1]
    assert "for this run only" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "home/tables/pixel1").glob("onnx*")] == []


def test_consistent_table_is_stored_despite_a_noisy_repeat(phone):
    random, timed_keys = Random(0), set()

    def get_slowdown(lowered, lowering):
        key = repr(lowered.shapes)
        is_repeat = key in timed_keys
        timed_keys.add(key)
        return random.uniform(1.1, 2) if is_repeat else 1

    phone.get_model_slowdown = get_slowdown
    result = profile_phone([V2], replace(UNCACHED_CONFIG, max_outlier_retimings=0), "float32")
    assert Path(result.path).exists() and result.held_out.percent_within_10 >= 90


def test_unsteady_extension_falls_back_to_the_stored_table(table_path, phone, v2_table_path):
    config = replace(SMALL_CONFIG, max_repeatability_checks=1, max_outlier_retimings=0)
    add_noise(phone)
    graphs = [ZOO["mobilenet_v1"].architecture.build(96)]
    with pytest.raises(costs.UnsteadyDevice, match="repeated within 5%"):
        profile_phone(graphs, config)
    assert resolve_phone_model(graphs, config).notes[-1].endswith("The previously stored table is used.")
    assert [path.read_bytes() for path in table_path.parent.glob("tflite*")] == [v2_table_path.read_bytes()]


def test_profile_selects_the_fastest_lowering(phone: FakePhone):
    def get_slowdown(lowered, lowering):
        has_depthwise_gates = any(isinstance(node.op, Depthwise) and node.op.kernel == 1 for node in lowered.nodes)
        return (2 if lowering.activations == "uint8" else 1) * (
            0.8 if has_depthwise_gates and phone.round_trip_count == 1 else 1
        )

    phone.get_model_slowdown = get_slowdown
    default = create_lowering("onnx", "int8", PIXEL1.backend)
    assert costs.get_fastest_lowering(PIXEL1, "onnx", "int8") == default
    model = resolve_phone_model([V2], SMALL_CONFIG, "onnx")
    fastest = costs.get_fastest_lowering(PIXEL1, "onnx", "int8")
    assert fastest == replace(default, gate="depthwise", activations="int8")
    assert model.predict_ms(lower_graph(V2, fastest)) == pytest.approx(
        compute_true_ms(lower_graph(V2, fastest)), rel=0.02
    )


def test_absent_device_falls_back_to_table_then_simulation_then_error(table_path, monkeypatch):
    detach_phone(monkeypatch)
    assert resolve_phone_model([V2]).source == "table"
    assert resolve_phone_model([V2], precision="float32").source == "simulated"
    assert costs.load_cost_model(PIXEL1, "onnx", "float32") is None
    with pytest.raises(costs.NoCosts, match="mobilefit profile --target pixel1 --format onnx"):
        resolve_phone_model([V2], format="onnx", precision="float32")


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"threads": 3}, "threads 1, not 3"),
        ({"delegate": "gpu"}, "delegate cpu, not gpu"),
        ({"cores": (0, 1)}, r"cores \[2, 3\], not \[0, 1\]"),
        ({"models": ("oriole",)}, "device Pixel, not oriole"),
        ({"transport": "ssh"}, "transport adb, not ssh"),
    ],
)
def test_different_conditions_raise_table_mismatch(table_path, v2_table_path, monkeypatch, overrides, reason):
    detach_phone(monkeypatch)
    target = replace(PIXEL1, published=None, core=None, **overrides)
    with pytest.raises(costs.TableMismatch, match=reason):
        costs.resolve_cost_model(target, "tflite", "int8", [V2])
    with pytest.raises(costs.TableMismatch, match=reason):
        costs.merge_table(target, v2_table_path)


def test_different_lowering_version_is_skipped_with_a_warning(table_path, capsys):
    save_table(replace(load_table(table_path), lowering_version=LOWERING_VERSION + 1), table_path)
    assert load_phone_model().source == "simulated"
    assert "lowering version" in capsys.readouterr().err


def test_different_runtime_version_gets_a_separate_table(table_path, phone, v2_table_path):
    phone.conditions = replace(phone.conditions, runtime_version="2.2")
    phone.get_model_slowdown = lambda lowered, lowering: 0.5
    profile_phone([V2], SMALL_CONFIG)
    assert table_path.read_bytes() == v2_table_path.read_bytes()
    model, lowered = load_phone_model(), lower_graph(V2, INT8)
    assert model.predict_ms(lowered) == pytest.approx(compute_true_ms(lowered) / 2, rel=0.02)


def test_merge_table_combines_overlapping_parts_idempotently(phone: FakePhone, v2_table_path, tmp_path):
    table = load_table(v2_table_path)
    entries = list(table.entries.items())
    for index, half in enumerate([entries[:100], entries[60:], entries[60:]]):
        save_table(replace(table, fit=None, entries=dict(half)), tmp_path / f"{index}.json")
        result = costs.merge_table(PIXEL1, tmp_path / f"{index}.json")
    assert load_table(Path(result.path)).entries == table.entries
    assert result.held_out == table.fit.held_out
    assert phone.run_count == 0


def test_merge_table_rejects_too_few_entries(phone, v2_table_path, tmp_path):
    table = load_table(v2_table_path)
    save_table(replace(table, entries=dict(list(table.entries.items())[:9])), tmp_path / "few.json")
    with pytest.raises(MobilefitError, match="too few"):
        costs.merge_table(PIXEL1, tmp_path / "few.json")
    assert load_phone_model().source == "simulated"


def test_loading_a_cost_model_imports_no_heavy_library(table_path):
    output = subprocess.check_output([*CHILD_COMMAND, "list-imports"], text=True)
    assert output.split() == ["table", "simulated", "[]"]


def test_host_profile_resumes_after_a_kill_and_concurrent_processes_build_one_table(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MOBILEFIT_HOME", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    host = find_target("host")
    assert subprocess.call([*CHILD_COMMAND, "profile-and-exit"]) == 9
    (pending_path,) = tmp_path.glob("tables/host/tflite*")
    path, saved_entries = pending_path.with_suffix(".json"), load_table(pending_path).entries
    assert 0 < len(saved_entries) < 28
    assert costs.load_cost_model(host, "tflite", "float32") is None

    processes = [subprocess.Popen([*CHILD_COMMAND, "profile"], stdout=subprocess.PIPE) for _ in range(2)]
    idle_run_count, busy_run_count = sorted(int(process.communicate()[0]) for process in processes)
    table = load_table(path)
    assert idle_run_count == 0 < busy_run_count
    assert len(table.entries) == 28
    # A host that slows down gets extra rounds, so only the saved prefix is compared.
    assert all(
        table.entries[key].rounds_ms[: len(saved.rounds_ms)] == saved.rounds_ms for key, saved in saved_entries.items()
    )
    assert costs.load_cost_model(host, "tflite", "float32").source == "table"

    for overrides in {"processor": "Another CPU"}, {"runtime_version": "0.1"}:
        save_table(replace(table, conditions=replace(table.conditions, **overrides)), path)
        assert costs.load_cost_model(host, "tflite", "float32") is None
        assert next(iter(overrides.values())) in capsys.readouterr().err


@pytest.mark.parametrize("has_stored_table", [False, True])
def test_merge_table_rejects_unrepeatable_timings(phone, v2_table_path, tmp_path, has_stored_table):
    table, rng = load_table(v2_table_path), Random(0)
    if has_stored_table:
        stored_path = Path(costs.merge_table(PIXEL1, v2_table_path).path)
    entries = {
        key: replace(entry, rounds_ms=tuple(ms * rng.uniform(1, 2) for ms in entry.rounds_ms))
        for key, entry in table.entries.items()
    }
    save_table(replace(table, entries=entries), tmp_path / "noisy.json")
    with pytest.raises(MobilefitError, match="not repeatable"):
        costs.merge_table(PIXEL1, tmp_path / "noisy.json")
    if has_stored_table:
        assert load_table(stored_path).entries == table.entries
    else:
        assert load_phone_model().source == "simulated"
