"""Writes two tiny base models with their tokenizer, for TRL's jobs to load as people do."""

import sys
from pathlib import Path

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = 8192

vocabulary = {"<pad>": 0, "<eos>": 1} | {f"w{number}": number for number in range(2, WORDS)}
words = Tokenizer(models.WordLevel(vocabulary, unk_token="<pad>"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
)
sizes = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
configs = {
    "dense": transformers.LlamaConfig(**sizes),
    "experts": transformers.Glm4MoeConfig(**sizes, **experts, head_dim=16),
}
transformers.set_seed(0)
for name, config in configs.items():
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(Path(sys.argv[1], name))
    tokenizer.save_pretrained(Path(sys.argv[1], name))
