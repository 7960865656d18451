"""Context parallelism: ranks that have the same batch divide its tokens inside the repeated blocks.

blocks        Runs each block on this rank's tokens. See Note [Split blocks].
arguments     Which of a block's arguments have a value for each token.
check         Finds out whether a block can be split, by the comparisons in `trial`.
attention     Trades tokens for heads around `scaled_dot_product_attention`.
boundary      The ways into a split block and out of it, and the tensor that passes between two.
exchange      The collectives.
transformers  What Transformers' models pass around their blocks: caches and router logits.
"""
