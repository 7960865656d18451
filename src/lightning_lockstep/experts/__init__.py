"""Expert parallelism: each rank keeps some experts of a mixture, and the tokens travel to them.

finding   Which modules of a model are experts.
dispatch  One call of such a module, spread over a group. See Note [Dispatch].
exchange  The collectives.

It knows nothing of sharding. `sharding/running/experts.py` lends it a rank's shards.
"""
