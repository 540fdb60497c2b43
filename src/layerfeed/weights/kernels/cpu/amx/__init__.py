"""Products of quantized matrices with several bfloat16 tokens, in Intel's tile registers."""
