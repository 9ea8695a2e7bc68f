"""Layout of the fusion diagram: taps on the left, and the fusion layers that read them on the right."""

from dataclasses import dataclass

from mobilefit.reports.formatting import format_millions, format_thousands
from mobilefit.search.fusion.summary import FusionSummary

WIDTH, NODE_WIDTH, NODE_HEIGHT = 560, 190, 26
_ROW_HEIGHT, _TITLE_HEIGHT = 34, 26
_COLOR_COUNT = 4


@dataclass(frozen=True)
class DiagramNode:
    x: float
    y: float
    title: str
    detail: str
    css_class: str


@dataclass(frozen=True)
class Diagram:
    height: float
    titles: list[DiagramNode]
    nodes: list[DiagramNode]
    edges: list[tuple[str, str]]
    """The SVG path and CSS class of each edge."""


def _format_macs(macs: int) -> str:
    return format_millions(macs) if macs >= 100_000 else format_thousands(macs)


def build_diagram(fusion: FusionSummary) -> Diagram:
    titles, nodes, edges, y = [], [], [], 0.0
    taps_height = sum(_TITLE_HEIGHT + _ROW_HEIGHT * len(source.taps) + 8 for source in fusion.sources)
    height = max(taps_height, 56 * (len(fusion.layers) + 1))
    layer_spacing, layer_x = height / (len(fusion.layers) + 1), WIDTH - NODE_WIDTH
    layer_ys = [layer_spacing * (index + 0.5) - NODE_HEIGHT / 2 for index in range(len(fusion.layers) + 1)]
    for index, source in enumerate(fusion.sources):
        css_class, used_taps = f"modality-{index % _COLOR_COUNT}", [layer.taps[index] for layer in fusion.layers]
        last_index = max(tap_index for tap_index, tap in enumerate(source.taps) if tap.name in used_taps)
        titles.append(DiagramNode(0, y, source.modality, source.extractor, css_class))
        y += _TITLE_HEIGHT
        for tap_index, tap in enumerate(source.taps):
            state = "pruned" if tap_index > last_index else "selected" if tap.name in used_taps else "computed"
            detail = "pruned" if tap_index > last_index else f"{tap.channels} · {_format_macs(tap.macs)}"
            nodes.append(DiagramNode(0, y, tap.name, detail, f"{css_class} {state}"))
            if 0 < tap_index <= last_index:
                edges.append((f"M{NODE_WIDTH / 2} {y}v{NODE_HEIGHT - _ROW_HEIGHT}", css_class))
            for layer_y in (layer_ys[layer_index] for layer_index, name in enumerate(used_taps) if name == tap.name):
                start_y, end_y = y + NODE_HEIGHT / 2, layer_y + NODE_HEIGHT * (index + 1) / (len(fusion.sources) + 1)
                path = f"M{NODE_WIDTH} {start_y}C{WIDTH / 2} {start_y} {WIDTH / 2} {end_y:.1f} {layer_x} {end_y:.1f}"
                edges.append((path, css_class))
            y += _ROW_HEIGHT
        y += 8
    for index, layer in enumerate(fusion.layers):
        y, detail = layer_ys[index], f"{layer.width} {layer.activation}"
        nodes.append(DiagramNode(layer_x, y, f"Layer {index + 1}", detail, "fused selected"))
        edges.append((f"M{layer_x + NODE_WIDTH / 2} {y + NODE_HEIGHT:.1f}V{layer_ys[index + 1]:.1f}", "fused"))
    nodes.append(DiagramNode(layer_x, layer_ys[-1], "Classifier", "", "fused selected"))
    return Diagram(height, titles, nodes, edges)
