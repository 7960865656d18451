"""Deferred logits: the head's output is computed in chunks, by the loss that consumes it.

heads       Finds the heads, and makes them return deferred logits.
deferred    The tensor type. See Note [Deferred logits].
operations  What can be done to deferred logits without computing all of them.
names       Which of torch's functions a tensor has been given.
losses      torch's losses on them.
expression  How their values follow from the hidden states.
vocabulary  What the ranks exchange, where tensor parallelism has split the classes.
chunks      Computes an expression and its gradients, some rows at a time.
"""
