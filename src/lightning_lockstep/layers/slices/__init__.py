"""Tensor parallelism: the ranks that share a batch each compute with a slice of a layer's weight.

plans     Reads a plan, and finds the layers and parameters that it means.
styles    How a layer computes with its slice. See Note [Split layers].
exchange  The collectives between the ranks.
scopes    Decides for each call whether it is split. See Note [Scopes].
check     Compares a split block with the whole one.
leaks     Refuses a loss that a slice has reached.
"""
