"""Long random prompts, and tiny models that take them."""

import random

from tests.support.checkpoints import write_llama, write_tokenizer

# Its attention is eager on every device, so it always holds its scores.
GPT_OSS = {"kind": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}


def random_prompts(count, shortest, longest):
    chance = random.Random(0)
    lengths = [chance.randint(shortest, longest) for _ in range(count)]
    return [[chance.randrange(3, 259) for _ in range(length)] for length in lengths]


def write_long(folder, **fields):
    defaults = {"num_hidden_layers": 2, "max_position_embeddings": 1 << 14}
    write_tokenizer(write_llama(folder, **defaults | fields))
    return folder
