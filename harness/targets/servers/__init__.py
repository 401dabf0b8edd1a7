"""vLLM's and SGLang's own servers, which the harness starts on the CPU with a tiny model."""
