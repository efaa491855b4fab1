"""What ONNX Runtime gives does not depend on its version, and a cache does not rely on that."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

from lockstep.frontend.speaker.embeddings import SpeakerEmbeddings
from lockstep.frontend.speaker.encoder import SpeakerEncoder, SpeakerEncoderConfig
from lockstep.frontend.speaker.onnx_network import OnnxModel
from tests.frontend.corpora import load, write_jsonl

# CAM++ pools its segments so. The last one is shorter than the others.
POOLING = """<ir_version: 8, opset_import: ["" : 14]>
pool (float[1, T, 80] x) => (float[1, 80] y) <int64[6] pads = {0, 0, 0, 0, 0, 0}> {
    turned = Transpose <perm = [0, 2, 1]> (x)
    padded = Pad <mode = "constant"> (turned, pads)
    means = AveragePool <kernel_shape = [100], strides = [100], pads = [0, 0], ceil_mode = 1> (padded)
    y = ReduceMin <axes = [2], keepdims = 0> (means)
}"""


@pytest.fixture
def path(tmp_path):
    onnx.save(onnx.parser.parse_model(POOLING), tmp_path / "pool.onnx")
    return tmp_path / "pool.onnx"


def test_padding_is_not_fused_into_pooling(path, monkeypatch):
    """With the fusion, ONNX Runtime 1.22 gives 0.3."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    monkeypatch.setattr(onnxruntime, "SessionOptions", lambda: options)
    np.testing.assert_allclose(OnnxModel(path)(np.ones((1, 130, 80), np.float32)), 1)
    assert "Pad" in [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]


def test_another_version_finds_nothing_in_the_cache(path, rows, monkeypatch):
    corpus, everything = load(write_jsonl(path.parent, rows)), np.arange(len(rows))

    def embeddings():
        return SpeakerEmbeddings(corpus, SpeakerEncoder.load(path), SpeakerEncoderConfig())

    embeddings().vectors(everything)
    assert embeddings().look_up(everything)[1].all()
    monkeypatch.setattr(onnxruntime, "__version__", "1.22.0")
    assert not embeddings().look_up(everything)[1].any()
