"""What a model is fed: its input domain, its class names, and real or synthetic pictures."""
