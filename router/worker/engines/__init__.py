"""What runs the model inside a worker. Engines take and give token ids."""
