"""The vLLM-type engine, and the TensorRT-LLM-type one that is built on it."""
