"""The catalogue of LoRA adapters: names, versions, validation and stored weights."""
