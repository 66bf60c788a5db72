"""LoRA adapters as plain PEFT saves them."""

import peft
import torch

from tests.support.tiny import Plain


def write_adapter(base, folder, size=0.05, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 6, "target_modules": ["q_proj", "o_proj"]} | settings)
    model = peft.get_peft_model(Plain(base).model, config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=size)
    model.save_pretrained(folder)
    return folder
