"""The SGLang-type engine. What the rest of the harness calls a block is a page here."""
