"""What data-parallel training needs: reading DDP and FSDP2 models, and averaging across ranks."""
