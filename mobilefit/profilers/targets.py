"""Deployment targets, parsed from devices.yaml. docs/devices.md describes every setting."""

import platform
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

from mobilefit import yaml_files as yaml
from mobilefit.encoding import stored_as
from mobilefit.errors import MobilefitError
from mobilefit.export.lowering import Backend
from mobilefit.export.lowering import Format as Format
from mobilefit.export.lowering import Precision as Precision
from mobilefit.profilers.arm_cores import ARM_CORES, PUBLISHED_DEVICES

Delegate = Literal["cpu", "gpu"]
TransportName = Literal["local", "adb", "ssh", "none"]
ProgramKind = Literal["classic", "litert"]

DEFAULT_DEVICES_FILE = Path("devices.yaml")


@stored_as(
    "Target",
    "name transport description format precision integer_only tflite_version onnxruntime_version delegate threads "
    "cores published models serial host ssh_config python benchmark_model onnxruntime_perf_test timeout_s _ _ _ _ _"
    " _",
)
@dataclass(frozen=True)
class Target:
    name: str
    transport: TransportName
    description: str = ""
    format: Format = "tflite"
    precision: Precision = "int8"
    integer_only: bool = False
    # The oldest runtimes that files must load in. `Conditions` records the runtime that a device is timed with.
    tflite_version: str = "2.14"
    onnxruntime_version: str = "1.17"
    delegate: Delegate = "cpu"
    threads: int = 1
    cores: Literal["fast", "all"] | tuple[int, ...] = "fast"
    published: str | None = None
    models: tuple[str, ...] = ()  # Android codenames, or prefixes of a board's model. Empty matches any device.
    serial: str | None = None
    host: str | None = None
    ssh_config: Path | None = None
    python: str = "python3"
    # One of Google's two builds, or a path. None selects board_script.py if it runs, and otherwise "classic".
    benchmark_model: ProgramKind | Path | None = None
    onnxruntime_perf_test: Path | None = None
    timeout_s: int = 60
    # The fields below are excluded from run identities: `processor_key` covers them.
    core: str | None = None
    clock_ghz: float | None = None
    npu: str | None = None
    system_config: str | None = None
    memory_mode: str | None = None
    vela_config: Path | None = None

    @property
    def backend(self) -> Backend:
        """Without a `core`, any device but an x86 host is assumed to have the most common ARM kernels."""
        if self.npu:
            return "ethos"
        if self.delegate == "gpu":
            return "gpu"
        if self.core:
            return ARM_CORES[self.core].family
        is_x86_host = self.transport == "local" and platform.machine().lower() not in ("aarch64", "arm64")
        return "x86" if is_x86_host else "dotprod"

    @property
    def processor_key(self) -> str:
        """The settings that determine the lowering and the cost model, and that run identities omit. Empty for x86."""
        settings = self.core, self.clock_ghz, self.npu, self.system_config, self.memory_mode, self.vela_config
        return "" if self.backend == "x86" else " ".join(map(str, (self.backend, *settings)))


def load_built_in_targets() -> dict[str, Target]:
    packaged_path, repository_path = (parent / "devices.yaml" for parent in Path(__file__).parents[1:3])
    path = packaged_path if packaged_path.exists() else repository_path
    return parse_targets(read_devices_file(path), path, {})


def load_targets(devices_file: Path | None = None) -> dict[str, Target]:
    """The built-in targets, overridden and extended by `devices_file`, or else by ./devices.yaml if it exists."""
    targets, path = load_built_in_targets(), devices_file or DEFAULT_DEVICES_FILE
    return parse_targets(read_devices_file(path), path, targets) if devices_file or path.exists() else targets


def find_target(name: str, devices_file: Path | None = None) -> Target:
    """The target `name` from `load_targets(devices_file)`. Raises MobilefitError if there is none."""
    targets = load_targets(devices_file)
    if name not in targets:
        raise MobilefitError(
            f"Unknown target {name!r}. {yaml.suggest_choice(name, targets)}\n"
            "`mobilefit devices add NAME` adds your own phone or board as a target."
        )
    return targets[name]


def validate_target_name(name: str) -> None:
    """Raise MobilefitError unless `name` is a valid and distinct directory name on every file system."""
    if re.fullmatch(r"con|prn|aux|nul|(com|lpt)\d", name):
        raise MobilefitError(f"{name!r} is an invalid target name, because Windows reserves it. Choose another.")
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,39}", name):
        example = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:40] or "my-phone"
        raise MobilefitError(f"{name!r} is an invalid target name. Use up to 40 of a-z, 0-9, - and _: {example!r}.")


def parse_targets(content: bytes, path: Path, base_targets: dict[str, Target]) -> dict[str, Target]:
    """Apply `content`, the devices file at `path`, to `base_targets`. Raises MobilefitError with the line number."""
    targets = dict(base_targets)
    with yaml.open_document(content, path) as root:
        for key, body in yaml.iterate_entries(root, "target names, each followed by its indented settings"):
            targets[key.value] = _parse_target(key, body, base_targets, path.absolute().parent)
    return targets


def read_devices_file(path: Path) -> bytes:
    return yaml.read_file(path, "a devices file")


def _parse_target(name: yaml.Node, body: yaml.Node, base_targets: dict[str, Target], directory: Path) -> Target:
    try:
        validate_target_name(name.value)
    except MobilefitError as error:
        raise yaml.NodeError(name, str(error)) from None
    expected = f"the settings of {name.value!r}, indented, such as `threads: 2`"
    settings = yaml.parse_settings(body, _SETTING_PARSERS, expected)
    settings |= {key: directory / value for key, value in settings.items() if isinstance(value, Path)}
    base_target = base_targets.get(name.value)
    if published := PUBLISHED_DEVICES.get(settings.get("published", "")):
        settings = {"core": published.core, "clock_ghz": published.clock_ghz} | settings
    if base_target is None and settings.keys() & {"core", "npu"}:
        settings = {"transport": "none", "integer_only": "npu" in settings} | settings
    if base_target is None and "transport" not in settings:
        raise yaml.NodeError(
            name,
            f"the new target {name.value!r} needs `transport:` local, adb or ssh, or a `core:` and a `clock_ghz:`.\n"
            f"To override a built-in target, use its name. {yaml.suggest_choice(name.value, base_targets)}",
        )
    target = replace(base_target, **settings) if base_target else Target(name.value, **settings)
    if conflict := _find_conflict(target):
        raise yaml.NodeError(name, f"{target.name} {conflict}")
    return target


def _find_conflict(target: Target) -> str | None:
    for setting, transport in [("serial", "adb"), ("host", "ssh"), ("ssh_config", "ssh")]:
        if getattr(target, setting) and target.transport != transport:
            return f"sets {setting}, which needs `transport: {transport}`. Change one of them."
    for setting in ("system_config", "memory_mode", "vela_config"):
        if getattr(target, setting) and not target.npu:
            return f"sets {setting}, which needs an `npu:`. Add one or remove {setting}."
    if target.npu and (target.core or target.transport != "none"):
        return "sets npu, whose latency is estimated by its compiler. Remove its `core:` and `transport:`."
    if not target.npu and (target.core is None) != (target.clock_ghz is None):
        return "needs both `core:` and `clock_ghz:` for a simulated latency, as in cortex-a76 and 2.4."
    if isinstance(target.cores, tuple) and len(target.cores) < target.threads:
        return f"has {target.threads} threads on {len(target.cores)} cores. List a core for each thread."
    if target.integer_only and target.precision != "int8":
        return "is integer_only, which needs `precision: int8`."
    return None


def _parse_cores(node: yaml.Node) -> str | tuple[int, ...]:
    if yaml.is_list(node):
        return tuple(sorted({yaml.make_int_parser(0, 1023)(item) for item in node.value}))
    return yaml.make_regex_parser("fast|all", "fast, all or a list of core indices such as [2, 3]")(node)


def _parse_path(node: yaml.Node) -> Path:
    try:
        return Path(yaml.parse_text(node)).expanduser()
    except RuntimeError:
        message = f"{node.value!r} refers to an unknown home directory. Use an absolute path."
        raise yaml.NodeError(node, message) from None


_parse_version = yaml.make_regex_parser(r"\d{1,3}\.\d{1,3}(\.\d{1,3})?", "a version such as 2.14")

_SETTING_PARSERS: dict[str, yaml.Parser] = {
    "description": yaml.parse_text,
    "transport": yaml.make_choice_parser(*get_args(TransportName)),
    "format": yaml.make_choice_parser(*get_args(Format)),
    "precision": yaml.make_choice_parser(*get_args(Precision)),
    "integer_only": yaml.parse_bool,
    "tflite_version": _parse_version,
    "onnxruntime_version": _parse_version,
    "delegate": yaml.make_choice_parser(*get_args(Delegate)),
    "threads": yaml.make_int_parser(1, 256),
    "cores": _parse_cores,
    "published": lambda node: None if yaml.is_null(node) else yaml.make_choice_parser(*PUBLISHED_DEVICES)(node),
    "models": lambda node: tuple(map(yaml.parse_text, yaml.get_items(node))),
    "serial": yaml.parse_text,
    "host": yaml.parse_text,
    "ssh_config": _parse_path,
    "python": yaml.parse_text,
    "benchmark_model": lambda node: (
        yaml.parse_text(node) if yaml.parse_text(node) in get_args(ProgramKind) else _parse_path(node)
    ),
    "onnxruntime_perf_test": _parse_path,
    "timeout_s": yaml.make_int_parser(1, 3600),
    "core": yaml.make_choice_parser(*ARM_CORES),
    "clock_ghz": yaml.make_float_parser(0.01, 10),
    "npu": yaml.parse_text,
    "system_config": yaml.parse_text,
    "memory_mode": yaml.parse_text,
    "vela_config": _parse_path,
}
