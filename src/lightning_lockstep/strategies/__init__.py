"""All that knows Lightning: the strategies, as mixins that serve the Trainer and Fabric in all four namespaces."""
