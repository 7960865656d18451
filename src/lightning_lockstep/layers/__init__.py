"""Changes how a model's layers compute, and not what: deferred logits, and context and tensor parallelism."""
