"""LoRA: adapters on disk, their share on a rank, and the rows of a step that use each."""
