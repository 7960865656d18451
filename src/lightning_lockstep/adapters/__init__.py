"""The Trainer and Fabric strategies, as mixins that serve both of Lightning's namespaces."""
