"""What a Transformers model needs to gain from our kernels: weights that stay packed, and a loss without its logits."""
