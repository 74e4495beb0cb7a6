"""Reads tensors and modules of PyTorch and NumPy, for the producer and the consumer alike."""
