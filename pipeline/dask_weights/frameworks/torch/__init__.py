"""PyTorch modules, DTensors and transformers models as the destination of a load."""
