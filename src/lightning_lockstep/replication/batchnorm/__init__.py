"""BatchNorm with the statistics of all ranks' samples.

interception  How the user's layers, unchanged, come to run our code.
calls         Whether all ranks make a call, or one makes it alone.
ballot        Asking the other ranks that, wherever they are.
layers        How a rank serves the calls of a layer that it skips.
statistics    The whole batch's, from each rank's.
function      The normalisation and its gradient, with one collective each.
kernels       Its passes over the activations.
compiled      The same, for torch.compile.
"""
