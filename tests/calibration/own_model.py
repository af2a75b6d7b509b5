"""A model with code of its own. Its experts are a plain list, and its blocks share a list too."""

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

WIDTH, EXPERTS = 64, 4


class OwnConfig(PreTrainedConfig):
    model_type = "own"
    vocab_size = 128
    initializer_range = 0.1


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2 = nn.Linear(WIDTH, 96, bias=False), nn.Linear(96, WIDTH, bias=False)

    def forward(self, x):
        return self.w2(self.w1(x).relu())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.router = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.ModuleList(Expert() for _ in range(EXPERTS))

    def forward(self, hidden, earlier):
        chosen = self.router(earlier[0]).argmax(-1)
        earlier.append(hidden.clone())
        hidden += self.mix(sum(earlier).roll(1, dims=1))
        update = torch.zeros_like(hidden)
        for number, expert in enumerate(self.experts):
            update[chosen == number] = expert(hidden[chosen == number])
        return hidden + update


class OwnForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(2))
        self.lm_head = nn.Linear(WIDTH, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids, **_):
        hidden = self.embed_tokens(input_ids)
        earlier = [hidden.clone()]
        for block in self.layers:
            hidden = block(hidden, earlier) * 1.5
        return CausalLMOutput(logits=self.lm_head(hidden + earlier[-1]))
