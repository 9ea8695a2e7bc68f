"""The error message for a file that failed validation: its findings, the stage that caused them, and the hints."""

from collections.abc import Sequence
from dataclasses import dataclass

from mobilefit.errors import format_option
from mobilefit.export.accuracy import Accuracy
from mobilefit.export.serialized_model import SerializedModel
from mobilefit.profilers.targets import Target


@dataclass(frozen=True)
class FailureContext:
    target: Target
    fast: bool
    """Whether the user asked for fast quantization."""
    compression_hint: str | None = None
    """How to request less compression. None if the network is the reference's."""
    float_accuracy: Accuracy | None = None
    """That of the compressed network before its conversion to a lower precision."""
    calibration_hint: str | None = None
    """How to use mobilefit's calibration. None if the file's scales come from it."""


def format_accuracy_failure(model: SerializedModel, accuracy: Accuracy, context: FailureContext) -> str:
    """The message for `model`, whose `accuracy` has the verdict "fail", with the advice that applies in `context`."""
    summary = (
        f"The {model.lowering.precision} file failed on {accuracy.count} validation samples, so it was not written."
    )
    findings = " ".join(finding.message for finding in accuracy.findings)
    return f"{summary} {findings}\n{_format_advice(model, accuracy, context)}"


def format_worst_layers(model: SerializedModel) -> str:
    """A sentence and a trailing space, or "" if the layers of `model` were not ranked."""
    layers = [error.layer for error in model.quantization.worst_layers[:3]] if model.quantization else []
    return f"The layers with the largest quantization error are {', '.join(layers)}. " if layers else ""


def format_hints(hints: Sequence[str]) -> str:
    *others, last = hints
    return f"Try {', '.join(others)}{' or ' * bool(others)}{last}."


def _format_advice(model: SerializedModel, accuracy: Accuracy, context: FailureContext) -> str:
    root_finding, precision = accuracy.findings[0], model.lowering.precision
    if root_finding.affects_float_model:
        hint = "Add training samples of the classes that it misses, or train it for longer."
        if root_finding.cause == "chance":
            hint = "Check that its label order and preprocessing match its training, or train it on more samples."
        return f"The float model has the same defect, so no conversion option can fix it. {hint}"
    # No limit excuses any other cause.
    is_drop_only = all(finding.cause in ("drop", "shift") for finding in accuracy.findings)
    limit_hints = [f"a higher {format_option('max_drop')}"] * is_drop_only
    float_accuracy, cause = context.float_accuracy, ""
    if float_accuracy:
        cause = (
            f"In float32 the compressed network has a drop of {float_accuracy.drop:.1f} points "
            f"and {float_accuracy.agreement:.0f}% agreement, so "
        )
    if context.compression_hint and (not float_accuracy or _is_compression_the_cause(accuracy, float_accuracy)):
        cause = f"{cause}the main cause is compression, not {precision}." if cause else "The cause is compression."
        return f"{cause} {format_hints([context.compression_hint, 'more training images', *limit_hints])}"
    cause += f"the main cause is the conversion to {precision}. " * bool(cause)
    hints = [*_list_conversion_hints(model, context), *limit_hints]
    return cause + format_worst_layers(model) + format_hints(hints)


def _is_compression_the_cause(accuracy: Accuracy, float_accuracy: Accuracy) -> bool:
    """Whether `float_accuracy` fails too, or has at least half of the loss that fails `accuracy`."""
    if float_accuracy.verdict == "fail":
        return True
    if accuracy.findings[0].cause == "agreement":
        return 100 - float_accuracy.agreement >= (100 - accuracy.agreement) / 2
    float_drops = {check.metric: check.drop for check in float_accuracy.checks}
    # A defect can fail a file without any failed check, and then the primary drop is attributed.
    failed_checks = [check for check in accuracy.checks if check.verdict == "fail"] or accuracy.checks[:1]
    return any(float_drops.get(check.metric, 0) >= check.drop / 2 for check in failed_checks)


def _list_conversion_hints(model: SerializedModel, context: FailureContext) -> list[str]:
    precision, target = model.lowering.precision, context.target
    if precision != "int8":
        return [
            format_option("precision", "float32") if precision == "float16" else f"another {format_option('format')}"
        ]
    hints = ["more calibration samples", *[f"omitting {format_option('fast')}"] * context.fast]
    if context.calibration_hint:
        hints = [context.calibration_hint]
    return hints + [format_option("precision", "float16")] * (not (target.integer_only or target.npu))
