"""A classifier's architecture: stem, stages and head."""

from dataclasses import dataclass, field, replace

from mobilefit.networks.blocks import Block, ConvBlock, MaxPoolBlock, SizedBlock
from mobilefit.networks.builder import Builder
from mobilefit.networks.graph import Graph
from mobilefit.networks.heads import ConvHead, DenseHead, Head
from mobilefit.networks.ops import Flatten, Input

__all__ = ["Architecture", "ConvHead", "DenseHead", "Head"]


@dataclass(frozen=True)
class Architecture:
    stem: ConvBlock
    stages: tuple[tuple[Block, ...], ...]
    head: Head | DenseHead | ConvHead = field(default_factory=Head)
    fixed_stem_below: float = 0.0
    """Width multipliers below this do not scale the stem."""
    same_padding: bool = False
    epsilon: float = 1e-5
    stem_pool: MaxPoolBlock | None = None

    def scale_width(self, width: float) -> Architecture:
        if width == 1:
            return self
        stem = self.stem if width < self.fixed_stem_below else self.stem.scale_width(width, 1)
        input_scale = stem.channels / self.stem.channels
        stages = []
        for stage in self.stages:
            blocks = []
            for block in stage:
                blocks.append(scaled_block := block.scale_width(width, input_scale))
                if isinstance(block, SizedBlock) and isinstance(scaled_block, SizedBlock):
                    input_scale = scaled_block.channels / block.channels
            stages.append(tuple(blocks))
        return replace(self, stem=stem, stages=tuple(stages), head=self.head.scale_width(width))

    def build(self, resolution: int = 224, classes: int = 1000) -> Graph:
        """Build the graph for square inputs of `resolution` pixels and `classes` outputs, with placeholder weights."""
        builder = Builder(self.same_padding, self.epsilon)
        x = builder.add_node("image", Input((3, resolution, resolution)))
        with builder.enter_block("stem", "stem"):
            x = self.stem.build(builder, x)
            if self.stem_pool:
                x = self.stem_pool.build(builder, x)
        for stage_number, stage in enumerate(self.stages, 1):
            for block_number, block in enumerate(stage, 1):
                with builder.enter_block(f"stage{stage_number}", f"stage{stage_number}.block{block_number}"):
                    x = block.build(builder, x)
        with builder.enter_block("head", "head"):
            x = builder.add_node("logits", Flatten(), self.head.build(builder, x, classes))
        return builder.to_graph(x)
