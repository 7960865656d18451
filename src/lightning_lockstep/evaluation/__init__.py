"""Evaluation and prediction that count each sample once, although the ranks get unequal numbers of them."""
