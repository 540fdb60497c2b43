"""Many prompts, one read of the model."""
