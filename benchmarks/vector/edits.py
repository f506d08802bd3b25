"""Edits of the three networks. Each real one says where its first differing layer must lie."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from benchmarks.vector.models import DINO, GPT, RESNET, build


@dataclass(frozen=True)
class Edit:
    """`make` is given the trained network, which it must leave alone. `layer` is None for a harmless edit."""

    title: str
    make: Callable[[nn.Module], nn.Module]
    layer: str | None = None


def changed(change):
    def make(network):
        network = copy.deepcopy(network)
        change(network)
        return network

    return make


def setting(path, **values):
    return changed(lambda network: [setattr(network.get_submodule(path), *item) for item in values.items()])


def replaced(path, layer):
    owner, _, name = path.rpartition(".")
    return setting(owner, **{name: layer.eval()})


def every(cls, **values):
    return changed(lambda network: [vars(one).update(values) for one in network.modules() if isinstance(one, cls)])


def around(path, before=lambda x: x, after=lambda y: y):
    """Edit the layer's forward, as a change of its source would."""

    def change(network):
        layer = network.get_submodule(path)
        forward = type(layer).forward
        members = {"forward": lambda self, x, *args, **kwargs: after(forward(self, before(x), *args, **kwargs))}
        layer.__class__ = type(type(layer).__name__, (type(layer),), members)

    return changed(change)


def scaled(key, factor):
    return changed(lambda network: network.state_dict()[key].mul_(factor))


def rebuilt(name, **settings):
    return lambda network: build(name, **settings)


class Clamp(nn.Module):
    def forward(self, x):
        return x.clamp(min=0)


def _fuse_the_stem(network):
    network.conv1 = fuse_conv_bn_eval(network.conv1, network.bn1)
    network.bn1 = nn.Identity().eval()


def _as_sequential(network):
    network = copy.deepcopy(network)
    return nn.Sequential(*network.children()).eval()


_dino = functools.partial(rebuilt, DINO)
_gpt = functools.partial(rebuilt, GPT)
_BLOCK = "transformer.h"

EDITS = {
    RESNET: [
        Edit("one ReLU to GELU", replaced("layer3.0.act1", nn.GELU()), "layer3.0.act1"),
        Edit("last ReLU to ReLU6", replaced("layer4.1.act2", nn.ReLU6()), "layer4.1.act2"),
        Edit("first ReLU to LeakyReLU", replaced("act1", nn.LeakyReLU()), "act1"),
        Edit("BatchNorm eps 1e-5 to 1e-3", every(nn.BatchNorm2d, eps=1e-3), "bn1"),
        Edit("one BatchNorm eps 1e-5 to 1e-4", setting("layer2.0.bn2", eps=1e-4), "layer2.0.bn2"),
        Edit("max-pool ceil_mode", setting("maxpool", ceil_mode=True), "maxpool"),
        Edit("max-pool to average", replaced("maxpool", nn.AvgPool2d(3, 2, 1)), "maxpool"),
        Edit("reflect padding", setting("conv1", padding_mode="reflect"), "conv1"),
        Edit("dilation 2", setting("layer4.1.conv1", dilation=(2, 2), padding=(2, 2)), "layer4.1.conv1"),
        Edit("global max-pool", replaced("global_pool.pool", nn.AdaptiveMaxPool2d(1)), "global_pool.pool"),
        Edit("RGB to BGR", around("", before=lambda x: x.flip(1)), "conv1"),
        Edit("input clamped to 2", around("", before=lambda x: x.clamp(-2, 2)), "conv1"),
        Edit("softmax on the logits", around("fc", after=lambda y: y.softmax(1)), "fc"),
        Edit("one weight 1% larger", scaled("layer2.1.conv1.weight", 1.01), "layer2.1.conv1"),
        Edit("train mode", changed(nn.Module.train), "bn1"),
        Edit("channels_last", changed(lambda network: network.to(memory_format=torch.channels_last))),
        Edit("ReLU as clamp", replaced("act1", Clamp())),
        Edit("ReLU not in place", every(nn.ReLU, inplace=False)),
        Edit("BatchNorm momentum", every(nn.BatchNorm2d, momentum=0.5)),
        Edit("BatchNorm fused into the stem", changed(_fuse_the_stem)),
        Edit("rewritten as nn.Sequential", _as_sequential),
        Edit("float64", changed(nn.Module.double)),
        Edit("more dropout", rebuilt(RESNET, drop_rate=0.3)),
    ],
    DINO: [
        Edit("GELU to its tanh form", _dino(hidden_act="gelu_pytorch_tanh"), "encoder.layer.0.mlp"),
        Edit("GELU to quick GELU", _dino(hidden_act="quick_gelu"), "encoder.layer.0.mlp"),
        Edit("LayerNorm eps 1e-6 to 1e-5", every(nn.LayerNorm, eps=1e-5), "encoder.layer.0.norm1"),
        Edit("one LayerNorm eps to 1e-3", setting("encoder.layer.7.norm2", eps=1e-3), "encoder.layer.7.norm2"),
        Edit("12 heads in place of 6", _dino(num_attention_heads=12), "encoder.layer.0.attention"),
        Edit("one attention scale", setting("encoder.layer.5.attention", scaling=0.1), "encoder.layer.5.attention"),
        Edit(
            "last attention causal", setting("encoder.layer.11.attention", is_causal=True), "encoder.layer.11.attention"
        ),
        Edit("one GELU to SiLU", replaced("encoder.layer.9.mlp.activation_fn", nn.SiLU()), "encoder.layer.9.mlp"),
        Edit("image transposed", around("embeddings", before=lambda x: x.transpose(2, 3)), "embeddings"),
        Edit("position embeddings 1% larger", scaled("embeddings.position_embeddings", 1.01), "embeddings"),
        Edit(
            "one LayerScale doubled", around("encoder.layer.3.layer_scale2", after=lambda y: 2 * y), "encoder.layer.3"
        ),
        Edit("eager attention", _dino(attn_implementation="eager")),
        Edit("GELU written in Python", _dino(hidden_act="gelu_python")),
        Edit("hidden states returned too", _dino(output_hidden_states=True)),
        Edit("a tuple in place of a ModelOutput", around("", after=lambda y: y.to_tuple())),
    ],
    GPT: [
        Edit("gelu_new to gelu", _gpt(activation_function="gelu"), f"{_BLOCK}.0.mlp"),
        Edit("gelu_new to ReLU", _gpt(activation_function="relu"), f"{_BLOCK}.0.mlp"),
        Edit("LayerNorm eps 1e-5 to 1e-6", every(nn.LayerNorm, eps=1e-6), f"{_BLOCK}.0.ln_1"),
        Edit("LayerNorm eps 1e-5 to 1e-3", every(nn.LayerNorm, eps=1e-3), f"{_BLOCK}.0.ln_1"),
        Edit("attention unscaled", _gpt(scale_attn_weights=False), f"{_BLOCK}.0.attn"),
        Edit("attention scaled by depth", _gpt(scale_attn_by_inverse_layer_idx=True), f"{_BLOCK}.1.attn"),
        Edit("6 heads in place of 12", _gpt(n_head=6), f"{_BLOCK}.0.attn"),
        Edit("one attention not causal", setting(f"{_BLOCK}.3.attn", is_causal=False), f"{_BLOCK}.3.attn"),
        Edit("positions off by one", around("transformer.wpe", before=lambda x: x + 1), "transformer.wpe"),
        Edit("logits capped softly", around("lm_head", after=lambda y: 300 * (y / 300).tanh()), "lm_head"),
        Edit("train mode", changed(nn.Module.train), "transformer"),
        Edit("eager attention", _gpt(attn_implementation="eager")),
        Edit("gelu_new by torch's kernel", _gpt(activation_function="gelu_pytorch_tanh")),
        Edit("no cache", _gpt(use_cache=False)),
        Edit("other dropout", _gpt(resid_pdrop=0.3, attn_pdrop=0.0)),
    ],
}
