"""One process's numbers: the order of the data, the weights of losses, and checks for what we cannot mend."""
