"""Measure a source tree: its lines by kind, and how many function names start with a verb."""

import argparse
import ast
import re
from collections import Counter
from pathlib import Path

# "from" and "to" are Python's conventions for conversions.
VERB_TEXT = """
accept accepts adapt add advance aggregate align allocate allows analyze annotate append apply assemble assert assign
attach augment average begin bind broadcast build cache calibrate call can cancel capture cast center check choose
clamp classify clean clear clip close collect combine compare compile complete compose compress compute concatenate
configure connect contains convert copy corrupt count covers create crop cut damage decode decompose deduplicate
define delete dequantize derive describe deserialize detect disable discard dispatch distill divide download draw drop
dump emit enable encode enforce ensure enter enumerate equalize escape estimate evaluate exceeds exclude execute
expand expect export extend extract fail fetch fill filter finalize find finish fit fits fix flatten flip flush fold
follow format from fuse gather generate get group grow handle has hash identify ignore import index infer initialize
inject insert inspect install interleave interpolate interrupt invert invoke is iterate join keep kill label launch
limit list load locate lock log look lower make map mark mask match matches measure meets merge migrate mock move
mutate narrow needs normalize open optimize order override pack pad parse partition patch pause permute pick pin place
plan plot poll pool pop populate predict prefix prepare preprocess print probe process profile project propagate
propose prune push put quantize query quote raise randomize rank read rebuild receive reconstruct record recover
redirect reduce refine refit register reject release remove rename render reorder repeat replace replay report require
resample rescale reserve reset reshape resize resolve restore restrict resume retry reuse rewrite rotate round run
sample save scale scan schedule score search select send serialize serve set shift should show shrink shuffle simplify
simulate skip slice smooth snap solve sort spawn split stack standardize start step stop store strip substitute
subtract suggest sum summarize supports suppress swap sweep synchronize synthesize take terminate test tighten time to
trace track train transform translate transpose trim truncate try tune unfold unpack unwrap update upload upsample use
uses validate verify visit wait walk warn widen wrap write yield
"""
VERBS = frozenset(VERB_TEXT.split())


def count_lines(source):
    """Count the lines of `source` as blank, import, documentation (comments and docstrings) or code."""
    lines = [line.strip() for line in source.splitlines()]
    kinds = ["documentation" if line.startswith("#") else "code" if line else "blank" for line in lines]
    for node in ast.walk(ast.parse(source)):
        is_import = isinstance(node, ast.Import | ast.ImportFrom)
        if is_import or (isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str)):
            for index in range(node.lineno - 1, node.end_lineno):
                kinds[index] = "import" if is_import else "documentation"
    return Counter(kinds)


def list_function_names(tree):
    """The names of the functions in `tree`, except properties, dunders and pytest fixtures."""
    return [
        node.name
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
        and not node.name.startswith("__")
        and not any(re.search("property|setter|fixture", ast.unparse(decorator)) for decorator in node.decorator_list)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("roots", nargs="+", type=Path, help="Directories of Python files.")
    for root in parser.parse_args().roots:
        sources = [path.read_text("utf-8") for path in root.rglob("*.py")]
        line_counts = sum(map(count_lines, sources), Counter())
        trees = list(map(ast.parse, sources))
        statement_count = sum(
            isinstance(node, ast.stmt)
            and not isinstance(node, ast.Import | ast.ImportFrom)
            and not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
            for tree in trees
            for node in ast.walk(tree)
        )
        names = [name for tree in trees for name in list_function_names(tree)]
        verb_count = sum(name.lstrip("_").split("_")[0] in VERBS for name in names)
        print(f"{root}: {line_counts.total()} lines {dict(sorted(line_counts.items()))}, {statement_count} statements")
        print(f"  {verb_count} of {len(names)} function names start with a verb ({verb_count / len(names):.1%})")


if __name__ == "__main__":
    main()
