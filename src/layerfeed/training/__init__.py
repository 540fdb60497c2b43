"""Fine-tuning a streamed model with LoRA.

Start with `job.py`.
"""
