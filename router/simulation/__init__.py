"""An engine's timing without the engine, and traffic replayed through the scheduler in virtual time."""
