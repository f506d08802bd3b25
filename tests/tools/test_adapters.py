"""Adapters as the real peft saves them."""

import copy
import json
import os
from pathlib import Path

import peft
import pytest
import torch
from torch import nn
from transformers import BertConfig, BertModel, GPT2Config, GPT2LMHeadModel

from lightning_devguard import load_model
from lightning_devguard.files.manifest import CheckpointError
from lightning_devguard.tools.convert import convert
from lightning_devguard.tools.inspect import inspect_file
from tests.files.samples import assert_same_state, saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TOKENS = torch.arange(8).view(2, 4)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv = nn.Embedding(8, 8), nn.Conv2d(1, 2, 3, padding=1)
        self.mix, self.head = nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, tokens):
        return self.head(self.mix(self.conv(self.embed(tokens)[:, None])).tanh())


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 6, "target_modules": ["mix"], **options})


def trained(base, config, **options):
    model = peft.get_peft_model(copy.deepcopy(base), config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter, std=0.3)
    model.save_pretrained("adapter", **options)
    return model


MERGEABLE = {
    "plain": lora,
    "every kind of layer": lambda: lora(target_modules=["embed", "conv", "mix"], modules_to_save=["head"]),
    "scales": lambda: lora(
        target_modules=["mix", "head"], use_rslora=True, alpha_pattern={"head": 1}, rank_pattern={"head": 3}
    ),
    "biases": lambda: lora(bias="all"),
}
OTHERS = {
    "use_dora": lambda: lora(use_dora=True),
    "IA3": lambda: peft.IA3Config(target_modules=["mix"], feedforward_modules=[]),
}


@pytest.mark.parametrize("name", [*MERGEABLE, *OTHERS])
def test_an_adapter_loads_into_its_layers_and_plain_lora_merges(name):
    base, config = Base(), (MERGEABLE | OTHERS)[name]
    expected = trained(base, config())(TOKENS)
    for path, adapter in (("adapter", "default"), ("adapter/adapter_model.safetensors", "mine")):
        model = peft.get_peft_model(copy.deepcopy(base), config(), adapter_name=adapter)
        assert torch.equal(load_model(model, path)(TOKENS), expected)
    if name in MERGEABLE:
        torch.testing.assert_close(load_model(base, "adapter")(TOKENS), expected)
    else:
        with pytest.raises(CheckpointError, match=rf"{name}.*\n.*PeftModel\.from_pretrained\(model, 'adapter'\)"):
            load_model(base, "adapter")


def test_inspect_convert_and_an_adapter_without_its_settings():
    expected = trained(base := Base(), lora(), safe_serialization=False)(TOKENS)
    assert inspect_file("adapter").kind == "PEFT adapter (LORA, rank 2), to be added to a base model"
    assert "adapter_config.json: not copied" in str(convert("adapter", "adapter.pt"))
    assert inspect_file("adapter.pt").kind.startswith("PEFT adapter")
    with pytest.raises(CheckpointError, match=r"its scale is in adapter_config\.json"):
        load_model(base, "adapter.pt")
    holder = nn.ModuleDict({"net": peft.get_peft_model(base, lora())})
    assert torch.equal(load_model(holder, "adapter.pt").net(TOKENS), expected)


def test_an_adapter_that_would_compute_something_else_is_refused():
    trained(Base(), lora())
    with pytest.raises(CheckpointError, match="lora_alpha=6, but the model's adapter has 8"):
        load_model(peft.get_peft_model(Base(), lora(lora_alpha=8)), "adapter")
    with pytest.raises(CheckpointError, match=r"Missing from the file \(2\):\n.*head\.lora_A"):
        load_model(peft.get_peft_model(Base(), lora(target_modules=["mix", "head"])), "adapter")
    with pytest.raises(CheckpointError, match="only the changes to a base model"):
        load_model(Base, "adapter")
    with pytest.raises(CheckpointError, match=r"has no mix\.weight"):
        load_model(nn.Linear(8, 8), "adapter")


def edit_settings(**changes):
    file = Path("adapter/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_lora_variant_of_a_later_peft_is_not_merged_as_plain_lora():
    base = Base()
    expected = trained(base, lora())(TOKENS)
    edit_settings(next_years_config={"gain": 2})
    with pytest.raises(CheckpointError, match=r"sets next_years_config.*\n.*PeftModel\.from_pretrained"):
        load_model(base, "adapter")
    edit_settings(next_years_config=None)
    torch.testing.assert_close(load_model(base, "adapter")(TOKENS), expected)


def test_a_variant_that_shows_in_no_key_must_be_the_models_too():
    trained(Base(), lora())
    edit_settings(alora_invocation_tokens=[1, 2])
    with pytest.raises(CheckpointError, match=r"alora_invocation_tokens=\[1, 2\], but the model's adapter has None"):
        load_model(peft.get_peft_model(Base(), lora()), "adapter")


def test_keys_that_a_transformers_class_declares_harmless(capsys):
    class Bert(BertModel):
        _keys_to_ignore_on_load_missing = (r"^pooler\.",)
        _keys_to_ignore_on_load_unexpected = (r"^old_head\.",)

    def holder():
        config = BertConfig(
            vocab_size=8, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
        )
        return nn.ModuleDict({"text": Bert(config)})

    source = holder()
    state = {key: value for key, value in source.state_dict().items() if "pooler" not in key}
    state |= {"text.embeddings.position_ids": torch.arange(512)[None], "text.old_head.bias": torch.ones(1)}
    model = load_model(holder, saved(state))
    assert_same_state(model.text.encoder.state_dict(), source.text.encoder.state_dict())
    assert "initial values of text.pooler.dense.bias, text.pooler.dense.weight:" in capsys.readouterr().err
    with pytest.raises(CheckpointError, match=r"Extra in the file \(1\):\n +old_head\.bias"):
        load_model(holder, saved(state | {"old_head.bias": torch.ones(1)}))


def test_a_whole_model_with_lora_layers_is_not_taken_for_a_renamed_one():
    source = trained(Base(), lora())
    assert torch.equal(
        load_model(peft.get_peft_model(Base(), lora()), saved(source.state_dict()))(TOKENS), source(TOKENS)
    )
    with pytest.raises(CheckpointError, match="the file has LoRA layers") as caught:
        load_model(Base(), saved(source.base_model.model.state_dict()))
    assert "likely" not in str(caught.value)
    assert "ignore" not in str(caught.value)


def test_a_transformers_model_from_its_own_shards_and_adapter():
    config = GPT2Config(vocab_size=8, n_positions=4, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    source = GPT2LMHeadModel(config).eval()
    source.generation_config.max_length = 3
    source.save_pretrained("base", max_shard_size=1000)
    assert len(os.listdir("base")) > 4
    model = load_model(GPT2LMHeadModel, "base")
    assert_same_state(model.state_dict(), source.state_dict())
    assert model.generation_config.max_length == 3
    expected = trained(source, lora(target_modules=["c_attn", "c_proj"]))(TOKENS).logits
    torch.testing.assert_close(load_model(model, "adapter")(TOKENS).logits, expected)
    with pytest.raises(CheckpointError, match="only the changes to a base model"):
        load_model(GPT2LMHeadModel, "adapter")
    trained(source, lora(target_modules=["lm_head"]))
    with pytest.raises(CheckpointError, match="tied to another weight"):
        load_model(source, "adapter")
