"""DDP and fully sharded strategies for PyTorch Lightning."""
