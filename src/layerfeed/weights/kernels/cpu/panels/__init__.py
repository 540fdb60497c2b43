"""Products of quantized matrices with several tokens, by the CPU's instructions for bfloat16."""
