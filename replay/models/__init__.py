"""Qwen3.5 hybrid, Llama, Qwen2 and Qwen3 as a list of layers, each with its own backward pass."""
