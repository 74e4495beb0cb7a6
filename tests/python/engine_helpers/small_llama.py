"""A model for real engines that loads at once, and whose heads split between two workers."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

PROMPT = list(range(3, 43))


def small_model(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=500, initializer_range=0.2, **sizes, **heads)
    config.architectures = ["LlamaForCausalLM"]
    model = AutoModelForCausalLM.from_config(config)
    # They would otherwise be ones in every model, so that stale ones would not show.
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    return model


def greedy(model):
    """transformers' own tokens after PROMPT."""
    tokens = model.generate(torch.tensor([PROMPT]), max_new_tokens=6, eos_token_id=None)
    return tokens[0, len(PROMPT) :].tolist()
