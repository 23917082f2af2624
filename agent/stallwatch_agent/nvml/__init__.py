"""The health of GPUs. A call of NVML can block for ever, so a helper process makes them all."""
