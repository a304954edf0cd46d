"""An engine's timing, without the engine."""
