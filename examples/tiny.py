"""A small language model and made-up text, so that the other examples need no download."""

import argparse
import os

import torch
from torch import nn

VOCABULARY_SIZE, WIDTH, LENGTH = 256, 128, 128


def parse_budget(default):
    parser = argparse.ArgumentParser()
    parser.add_argument("--budget", default=default, help=f"such as {default}, min or auto")
    return parser.parse_known_args()[0].budget


def build_layers():
    blocks = [nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(6)]
    return [nn.Embedding(VOCABULARY_SIZE, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY_SIZE)]


def make_batch(rows=8):
    return torch.randint(VOCABULARY_SIZE, (rows, LENGTH))


def compute_loss(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def build_llama():
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": 6, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY_SIZE, **sizes))


def build_tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(word): word for word in range(VOCABULARY_SIZE)}, unk_token="2")
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")


def build_dataset():
    import datasets

    rows = [torch.randint(3, VOCABULARY_SIZE, (length,)).tolist() for length in range(LENGTH // 2, LENGTH)]
    return datasets.Dataset.from_dict({"input_ids": rows})


def init_distributed():
    """Join the ranks that torchrun started, and return this one's device."""
    cuda = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if cuda else torch.device("cpu")
    if cuda:
        torch.cuda.set_device(device)
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("nccl" if cuda else "gloo")
    return device
