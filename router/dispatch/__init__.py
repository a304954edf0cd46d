"""A request's life: admit, queue, lease a worker, stream, retry or resume, release."""
