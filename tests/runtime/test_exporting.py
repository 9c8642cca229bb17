import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import harken
from tests.reference import randomized

SIZES = {"dim": 8, "num_layers": 1, "num_heads": 2}
WINDOW = harken.Window.chunked(2, 2)


def recogniser(encoder):
    frontend = nn.Sequential(
        harken.LogMel(sample_rate=800, num_mels=6, floor=0.01),
        harken.ConvolutionalSubsampling(input_dim=6, dim=8, factor=2),
    )
    return harken.CTCModel(frontend=frontend, encoder=encoder, vocab_size=5)


def classifier():
    embedding = harken.Embedding(vocab_size=9, dim=4)
    encoder = harken.RecurrentEncoder(hidden_dim=6, bidirectional=True, embedding=embedding)
    return harken.Classifier(encoder=encoder, pooling="max", num_classes=3)


@pytest.mark.parametrize(
    ("module", "x"),
    [
        (harken.TransformerEncoder(**SIZES), torch.randn(3, 70, 8)),
        (harken.BranchformerEncoder(**SIZES, positions="rotary"), torch.randn(3, 70, 8)),
        (harken.RecurrentEncoder(hidden_dim=8, cell="gru"), torch.randn(3, 70, 8)),
        (recogniser(harken.ConformerEncoder(**SIZES)), torch.randn(3, 70)),
        (classifier(), torch.randint(9, (3, 70))),
    ],
    ids=lambda value: type(value).__name__,
)
def test_onnx_runtime_equals_eager_at_unseen_sizes(module, x, tmp_path):
    harken.export(randomized(module).train(), tmp_path / "model.onnx")
    assert module.training
    session, lengths = (
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
        torch.tensor([70, 0, 1]),
    )
    actual = map(torch.from_numpy, session.run(None, {"x": x.numpy(), "lengths": lengths.numpy()}))
    y = module.eval()(x, lengths)
    assert_close(tuple(actual), y if isinstance(y, tuple) else (y,), atol=1e-4, rtol=1e-4)


def test_an_exported_step_streams_to_the_offline_result(tmp_path):
    layers = [
        harken.ConformerEncoder(**SIZES, kernel_size=5),
        harken.RecurrentEncoder(hidden_dim=8),
    ]
    model = randomized(recogniser(harken.Stack(layers)))
    stream = harken.stream(model, window=WINDOW)
    harken.export(stream, tmp_path / "step.onnx")
    session, x = onnxruntime.InferenceSession(tmp_path / "step.onnx"), torch.randn(2, 300)
    state = {
        entry.name: torch.zeros(2, *entry.shape[1:])
        .numpy()
        .astype("int64" if "int" in entry.type else "float32")
        for entry in session.get_inputs()[2:]
    }
    outputs = []
    for piece in x.split(stream.chunk, dim=1):
        lengths = torch.tensor([piece.shape[1], 0]).numpy()
        y, sizes, *new = session.run(None, {"x": piece.numpy(), "lengths": lengths, **state})
        state = dict(zip(state, new, strict=True))
        outputs.append(torch.from_numpy(y[0, : sizes[0]]))
    assert_close(torch.cat(outputs), model(x[:1], window=WINDOW)[0][0], atol=1e-4, rtol=1e-4)


def test_a_wrong_export_leaves_the_old_file(tmp_path):
    class Unfaithful(harken.FeedForward):
        def compute(self, x, context):
            return x * (1 + torch.compiler.is_exporting())

    (path := tmp_path / "model.onnx").write_text("old")
    with pytest.raises(RuntimeError, match="nothing was written"):
        harken.export(Unfaithful(dim=8), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (harken.TransformerDecoder(**SIZES), "more than x and lengths"),
        (harken.freeze(harken.FeedForward(dim=64)), "Export the original"),
        (harken.FeedForward(dim=8).half(), "float32"),
        (harken.Pooling(), "example="),
        (
            harken.stream(harken.TransformerEncoder(**SIZES), window=harken.Window.causal()),
            "left edge",
        ),
    ],
)
def test_refusals_name_the_remedy(module, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        harken.export(module, tmp_path / "model.onnx")


def test_sines_are_taken_in_float32_which_old_runtimes_have(tmp_path):
    import onnx

    encoder = harken.ConformerEncoder(dim=8, num_layers=1, num_heads=2)
    harken.export(encoder, tmp_path / "model.onnx")
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "model.onnx")).graph
    sines = {node.output[0] for node in graph.node if node.op_type in ("Sin", "Cos")}
    types = {value.type.tensor_type.elem_type for value in graph.value_info if value.name in sines}
    assert types == {onnx.TensorProto.FLOAT}
