"""Adapters for PyTorch models, Transformers, vLLM and SGLang. Each imports its library late."""
