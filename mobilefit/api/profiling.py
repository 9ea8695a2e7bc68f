"""The `profile` and `devices` functions."""

from collections.abc import Sequence

from mobilefit.api.arguments import (
    PathLike,
    find_targets,
    load_model,
    resolve_file_type,
    to_optional_path,
    to_path,
    to_sequence,
)
from mobilefit.api.validation import validate_arguments
from mobilefit.errors import MobilefitError
from mobilefit.export.lowering import Format, Precision
from mobilefit.networks.model import Model
from mobilefit.profilers import costs
from mobilefit.profilers.costs import ProfileResult
from mobilefit.profilers.devices import (
    AddedDevice,
    DeviceCheck,
    DeviceList,
    add_device,
    check_device,
    list_devices,
)


@validate_arguments
def profile(
    *,
    target: str,
    models: Sequence[Model | PathLike] = (),
    format: Format | None = None,
    precision: Precision | None = None,
    merge: PathLike | None = None,
    imports: Sequence[PathLike] = (),
    download: bool = False,
    devices: PathLike | None = None,
) -> ProfileResult:
    """Measure or extend `target`'s latency table for `format` and `precision`, to cover `models` or the whole zoo.

    Instead, `merge` adds a mobilefit table, or `imports` reads Once-for-All or ProxylessNAS tables. `download` allows
    fetching benchmark_model. For an Ethos-U target, it compiles and caches the cost model's sample networks.
    """
    if sum(map(bool, (models, merge, imports))) > 1:
        raise MobilefitError("Profiling models, merging and importing are separate steps. Run one at a time.")
    (resolved_target,) = find_targets([target], devices)
    file_type = resolve_file_type(resolved_target, format, precision)
    if resolved_target.npu and (merge or imports):
        raise MobilefitError(
            f"{resolved_target.name} takes its latency from Vela, so it uses no merged or imported table."
        )
    if merge:
        return costs.merge_table(resolved_target, to_path(merge))
    if imports:
        return costs.import_tables(resolved_target, *file_type, [to_path(file) for file in to_sequence(imports)])
    graphs = [load_model(model, shapes_only=True).graph for model in to_sequence(models)]
    if resolved_target.npu:
        from mobilefit.profilers.ethos.costs import build_cost_model

        return build_cost_model(resolved_target, costs.get_fastest_lowering(resolved_target, *file_type), graphs)[1]
    return costs.profile_target(resolved_target, *file_type, graphs, download=download)


@validate_arguments
def devices(devices: PathLike | None = None) -> DeviceList:
    """List the attached phones and the targets, including those in the YAML file `devices`."""
    return list_devices(to_optional_path(devices))


@validate_arguments
def devices_add(
    name: str,
    *,
    serial: str | None = None,
    host: str | None = None,
    ssh_config: PathLike | None = None,
    devices: PathLike | None = None,
) -> AddedDevice:
    """Add the phone `serial`, or the board at `host` (with `ssh_config`), to the file `devices` as target `name`."""
    return add_device(
        name, to_optional_path(devices), serial=serial, host=host, ssh_config=to_optional_path(ssh_config)
    )


@validate_arguments
def devices_check(
    target: str, *, format: Format | None = None, download: bool = False, devices: PathLike | None = None
) -> DeviceCheck:
    """Check `target`'s connection, `format` benchmark program (which `download` may fetch), cores and temperature.

    A failed step is reported in the result, not raised.
    """
    (resolved_target,) = find_targets([target], devices)
    return check_device(resolved_target, resolve_file_type(resolved_target, format, None)[0], download=download)
