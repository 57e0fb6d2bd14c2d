"""What every layer shares: types, array specs, quantizers, GPUs and plans."""
