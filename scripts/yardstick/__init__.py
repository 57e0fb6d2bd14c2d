"""What te_rtc is measured against: Transformer Engine, torch.compile and Liger."""
