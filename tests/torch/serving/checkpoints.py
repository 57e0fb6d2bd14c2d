"""Small models whose weights fill whole blocks, and a reader of checkpoints that is not ours."""

import json

import pytest
import torch

from tests.torch.hf.models import tiny, transformers
from tests.torch.hf.test_experts import mixture
from tests.torch.toy_models import error

safetensors = pytest.importorskip("safetensors.torch")

FORMATS = "fp8", "compressed-tensors"
SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}


def uneven(model):
    """Scales then differ from block to block and from row to row, so a misplaced one shows."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "proj" in name and weight.ndim > 1:
                weight.normal_(std=0.03)
                weight[..., 100:, :] *= 3
                weight[..., 110:] *= 0.3
    return model


def dense(kind="llama", **options):
    return uneven(tiny(kind, **SIZES | options))


def experts(kind="mixtral", **options):
    return uneven(mixture(kind, **SIZES | {"moe_intermediate_size": 128} | options))


def tensors_in(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {key: x for file in files for key, x in safetensors.load_file(file).items()}


def fp8_layers(folder):
    found = tensors_in(folder).items()
    return {key.removesuffix(".weight") for key, x in found if x.dtype == torch.float8_e4m3fn}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def read_by_transformers(folder, **options):
    """Dequantized, and with no key missing, and none left over but the scales of activations."""
    method = config_in(folder)["quantization_config"]["quant_method"]
    if method != "fp8":
        pytest.importorskip("compressed_tensors")
    kind = getattr(
        transformers, "FineGrainedFP8Config" if method == "fp8" else "CompressedTensorsConfig"
    )
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=kind(dequantize=True), output_loading_info=True, **options
    )
    assert all(key.endswith(".input_scale") for key in info.pop("unexpected_keys"))
    assert not any(info.values()), info
    for layer in model.modules():  # transformers 5.17 leaves the scales that it has applied
        for name in {"weight_scale", "input_scale"} & dict(layer.named_parameters()).keys():
            delattr(layer, name)
    return model


def assert_rounded(got, expected):
    """Each tensor is the same, but for the rounding of an FP8 weight: 2.7% on average."""
    got, expected = got.state_dict(), expected.state_dict()
    assert got.keys() == expected.keys()
    for name, tensor in expected.items():
        assert got[name].dtype == tensor.dtype, name
        if "proj" in name and tensor.ndim > 1:
            assert error(got[name].float(), tensor.float()) < 0.03, name
        else:
            torch.testing.assert_close(got[name], tensor, msg=name)
