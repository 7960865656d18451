"""Our transports for CPU tensors: shared memory within a host, gloo between hosts, and both together."""
