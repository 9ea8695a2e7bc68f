"""ONNX imports compared with ONNX Runtime: padding, pooling divisors, layouts and decomposed activations."""

from collections import Counter

import numpy as np
import pytest

from benchmarks.onnx_cases import load_cases, run_case
from mobilefit.errors import MobilefitError
from mobilefit.importers.model_import import import_file
from tests.importers.onnx_models import OnnxBuilder, get_op_kinds, import_and_verify, make_image, run_onnx

WINDOWS = [
    {"pads": [1, 1, 1, 1]},
    {"pads": [0, 0, 1, 1]},
    {"auto_pad": "SAME_UPPER"},
    {"auto_pad": "SAME_LOWER"},
    {"pads": [1, 1, 1, 1], "ceil_mode": 1},
    {"ceil_mode": 1},
]


def verify_feature_map(builder, x, directory):
    features = run_onnx(builder.build_model(x).SerializeToString(), make_image(builder.shape[2])).size
    return import_and_verify(builder, builder.add_classifier(x, features), directory)


@pytest.mark.parametrize("size", [7, 8])
@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_window_ops_match_onnxruntime_at_borders(size, window, tmp_path):
    builder = OnnxBuilder((1, 3, size, size), opset=19)
    x, attributes = builder.add_stem(), {"kernel_shape": [3, 3], "strides": [2, 2], **window}
    parts = [
        builder.MaxPool(x, **attributes),
        *(builder.AveragePool(x, count_include_pad=flag, **attributes) for flag in (0, 1)),
    ]
    if "ceil_mode" not in window:
        parts.append(builder.Conv(x, builder.make_weights(4, 4, 3, 3), group=2, **attributes))
    verify_feature_map(builder, builder.Concat(*parts, axis=1), tmp_path)


@pytest.mark.parametrize(("pads", "merged"), [((1, 1, 1, 1), True), ((0, 0, 1, 1), True), ((2, 0, 0, 2), False)])
def test_pad_folds_into_following_conv_when_exact(pads, merged, tmp_path):
    builder = OnnxBuilder()
    x = builder.Pad(builder.add_stem(), [0, 0, *pads[:2], 0, 0, *pads[2:]])
    network = verify_feature_map(
        builder, builder.Conv(x, builder.make_weights(8, 1, 3, 3), group=8, strides=[2, 2]), tmp_path
    )
    assert ("Pad" not in get_op_kinds(network)) == merged


@pytest.mark.parametrize(("relu", "value", "merged"), [(True, 0.0, True), (False, 0.0, False), (False, -np.inf, True)])
def test_pad_folds_into_max_pool_only_when_fill_is_neutral(relu, value, merged, tmp_path):
    builder = OnnxBuilder()
    x = builder.Relu(builder.add_stem()) if relu else builder.add_stem()
    x = builder.MaxPool(builder.Pad(x, [0, 0, 1, 1] * 2, value), kernel_shape=[3, 3], strides=[2, 2])
    assert ("Pad" not in get_op_kinds(verify_feature_map(builder, x, tmp_path))) == merged


def add_shifted_relu6(builder, x):
    return builder.Clip(builder.Add(x, 3.0), 0.0, 6.0)


@pytest.mark.parametrize(
    ("decomposition", "kind"),
    [
        (lambda b, x: b.Div(b.Mul(x, add_shifted_relu6(b, x)), 6.0), "hard_swish"),
        (lambda b, x: b.Mul(b.Mul(add_shifted_relu6(b, x), 1 / 6), x), "hard_swish"),
        (lambda b, x: b.Mul(b.Div(x, 6.0), add_shifted_relu6(b, x)), "hard_swish"),
        (lambda b, x: b.Mul(x, b.HardSigmoid(x, alpha=1 / 6)), "hard_swish"),
        (lambda b, x: b.Div(add_shifted_relu6(b, x), 6.0), "hard_sigmoid"),
        (lambda b, x: b.HardSigmoid(x), "hard_sigmoid"),
        (lambda b, x: b.Mul(b.Sigmoid(x), x), "swish"),
        (lambda b, x: b.Min(b.Max(x, 0.0), 6.0), "relu6"),
        (lambda b, x: b.Clip(x, -1.0, 2.0), "Clip"),
    ],
)
def test_decomposed_activation_fuses_into_one_op(decomposition, kind, tmp_path):
    builder = OnnxBuilder()
    assert get_op_kinds(verify_feature_map(builder, decomposition(builder, builder.add_stem()), tmp_path)) == [
        "Conv",
        kind,
        "Conv",
    ]


def test_channel_shuffle_imports_with_dynamic_batch(tmp_path):
    builder = OnnxBuilder(("batch", 3, 8, 8))
    x = builder.add_stem()
    batch = builder.Unsqueeze(builder.Gather(builder.Shape(x), 0), [0])
    x = builder.Transpose(builder.Reshape(x, builder.Concat(batch, [2, 4, 8, 8], axis=0)), perm=[0, 2, 1, 3, 4])
    left, right = builder.Split(builder.Reshape(x, [0, -1, 8, 8]), [3, 5], axis=1, outputs=2)
    network = verify_feature_map(builder, builder.Concat(builder.Relu(right), left, axis=1), tmp_path)
    assert Counter(get_op_kinds(network)) == {"Conv": 2, "Shuffle": 1, "Slice": 2, "relu": 1, "Concat": 1}


def test_nhwc_model_imports_with_equal_axis_sizes(tmp_path):
    builder = OnnxBuilder((1, 8, 8, 3))
    x = builder.Transpose(builder.add_stem(builder.Transpose("x", perm=[0, 3, 1, 2])), perm=[0, 2, 3, 1])
    gate = builder.Sigmoid(builder.ReduceMean(x, axes=[1, 2]))
    x = builder.Add(builder.Mul(builder.Mul(gate, x), gate), builder.make_weights(8))
    import_and_verify(builder, builder.add_classifier(x, 512), tmp_path)


@pytest.mark.parametrize(
    "build_invalid_op",
    [
        lambda b, x: b.Add(x, b.Transpose(x, perm=[0, 2, 3, 1])),
        lambda b, x: b.Mul(x, b.make_weights(8)),
        lambda b, x: b.Softmax(x, axis=3),
        lambda b, x: b.Conv(b.Transpose(x, perm=[0, 1, 3, 2]), b.make_weights(8, 8, 1, 1)),
    ],
)
def test_layout_mismatch_is_rejected_with_equal_axis_sizes(build_invalid_op, tmp_path):
    builder = OnnxBuilder()
    x = build_invalid_op(builder, builder.add_stem())
    with pytest.raises(MobilefitError, match=builder.nodes[-1].name):
        import_file(builder.save(builder.add_classifier(x, 512), tmp_path / "model.onnx"))


def test_import_error_lists_all_unsupported_nodes(tmp_path):
    builder = OnnxBuilder()
    x = builder.Erf(builder.Elu(builder.Erf(builder.Conv("x", builder.make_weights(8, 3, 1, 3)))))
    with pytest.raises(MobilefitError) as error:
        import_file(builder.save(builder.add_classifier(x, 384), tmp_path / "model.onnx"))
    assert str(error.value).splitlines()[1:] == [
        "  Conv with a kernel of 1x3: conv0",
        "  Erf: erf1, erf3",
        "  Elu: elu2",
    ]


def test_resolution_change_works_with_global_pool_but_not_flatten(tmp_path):
    builder = OnnxBuilder()
    pooled = import_and_verify(
        builder, builder.add_classifier(builder.AveragePool(builder.add_stem(), kernel_shape=[8, 8]), 8), tmp_path
    )
    assert pooled.set_resolution(40).graph.shapes["stem.conv"] == (8, 40, 40)
    flattened = verify_feature_map(builder, builder.add_stem(), tmp_path)
    for size in (6, 40):
        with pytest.raises(MobilefitError, match=rf"cannot take {size}-pixel images: its layer head\.conv"):
            flattened.set_resolution(size)


def test_handlers_pass_onnx_backend_cases():
    ops = ["Conv", "Gemm", "Clip", "HardSigmoid", "Softmax", "Concat", "Split", "Resize", "Flatten", "Transpose"]
    verdicts = Counter(map(run_case, load_cases(ops)))
    assert not verdicts["wrong"] and verdicts["passes"] >= 75
