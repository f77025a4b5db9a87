"""A tiny Llama, quantised by the real libraries, with peft's adapters."""

from functools import partial

import torch
from peft import LoraConfig, get_peft_model
from torchao import quantization as ao
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig, TorchAoConfig

from tests.support.device import DEVICE

CONFIG = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
CONFIG |= {"num_attention_heads": 2, "use_cache": False}

_nf4 = partial(BitsAndBytesConfig, load_in_4bit=True, bnb_4bit_quant_type="nf4")
FORMATS = {
    "nf4": _nf4,
    "nested": partial(_nf4, bnb_4bit_use_double_quant=True),
    "fp4": partial(_nf4, bnb_4bit_quant_type="fp4"),
    "bf16 storage": partial(
        _nf4, bnb_4bit_quant_storage=torch.bfloat16, bnb_4bit_compute_dtype=torch.bfloat16
    ),
    "int8": partial(BitsAndBytesConfig, load_in_8bit=True),
    "torchao int8": lambda: TorchAoConfig(ao.Int8WeightOnlyConfig()),
    "torchao groups": lambda: TorchAoConfig(ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32))),
    "torchao float8": lambda: TorchAoConfig(ao.Float8WeightOnlyConfig()),
}


def save_base(folder, seed=0, **changes):
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(LlamaConfig(**CONFIG | changes)).save_pretrained(folder)
    return folder


def load(folder, kind):
    config = FORMATS[kind]() if kind in FORMATS else None
    model = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map=torch.empty(0, device=DEVICE).device
    )
    for layer in model.model.layers.modules() if kind == "torchao nf4" else ():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(ao.to_nf4(layer.weight.detach(), 64, 16), False)
    return model


def with_adapters(model, **options):
    torch.manual_seed(1)
    options = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False} | options
    return get_peft_model(model, LoraConfig(r=2, **options)).train()


def tokens(seed, rows=6):
    return torch.randint(32, (rows, 5), generator=torch.Generator().manual_seed(seed))


def loss_fn(model, ids):
    return model(input_ids=ids, labels=ids).loss
