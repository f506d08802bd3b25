"""Published folders load to the model that their own library gives."""

import pytest
import torch

from lightning_devguard import load_model
from lightning_devguard.tools.convert import convert
from lightning_devguard.tools.inspect import inspect_file

pytestmark = pytest.mark.ecosystem


def download(name):
    hub = pytest.importorskip("huggingface_hub")
    return hub.snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])


def assert_same_weights(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_resnet18():
    folder = download("timm/resnet18.a1_in1k")
    found = inspect_file(folder)
    assert (found.kind, found.values, found.loads_anywhere) == ("weights of resnet18", 11_699_132, True)
    timm = pytest.importorskip("timm")
    convert(folder, "resnet.pt")
    expected = timm.create_model("resnet18.a1_in1k", pretrained=True)
    for path in (folder, "resnet.pt"):
        assert_same_weights(load_model(timm.create_model("resnet18"), path), expected)


def test_wav2vec2_lacks_only_a_weight_for_training():
    cls = pytest.importorskip("transformers").Wav2Vec2ForCTC
    folder = download("facebook/wav2vec2-base-960h")
    sound = torch.randn(1, 4000)
    torch.testing.assert_close(load_model(cls, folder)(sound).logits, cls.from_pretrained(folder)(sound).logits)


@pytest.mark.parametrize(
    ("name", "class_name"),
    [
        ("openai/whisper-tiny", "WhisperForConditionalGeneration"),
        ("facebook/dinov2-small", "Dinov2Model"),
        ("distilbert/distilgpt2", "GPT2LMHeadModel"),
        ("sentence-transformers/all-MiniLM-L6-v2", "BertModel"),
    ],
)
def test_a_model_is_built_from_its_folder(name, class_name):
    cls, folder = getattr(pytest.importorskip("transformers"), class_name), download(name)
    assert_same_weights(load_model(cls, folder), cls.from_pretrained(folder))
