"""The least that Dynamo's frontend takes for a model. No weights, and nothing to download."""

import json
from pathlib import Path

NAME = "tiny"
VOCABULARY = 4096
"""It must cover the ids that the mocker draws."""
PROMPT_TOKENS = range(VOCABULARY, 2**31)
"""They are never looked up, but must be below the model's `vocab_size`."""


def write_model(folder: Path) -> None:
    words = {"type": "WordLevel", "unk_token": "t0", "vocab": {f"t{token}": token for token in range(VOCABULARY)}}
    files = {
        "config.json": {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "max_position_embeddings": 2**24,
            "vocab_size": PROMPT_TOKENS.stop,
            "eos_token_id": 0,
        },
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "Whitespace"},
            "model": words,
        },
        # Without a template the model is never listed, even for completions.
        "tokenizer_config.json": {"chat_template": "{{ messages }}"},
    }
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
