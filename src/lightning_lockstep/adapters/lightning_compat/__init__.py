"""Every private name of Lightning that we touch, and the Trainer's safeguards. `contract.py` lists the names."""
