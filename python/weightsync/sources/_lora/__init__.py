"""LoRA: reading PEFT's layers, merging them into the weights, and sending an adapter alone."""
