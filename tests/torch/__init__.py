"""te_rtc.torch: the custom operators, the layers and `convert`."""
