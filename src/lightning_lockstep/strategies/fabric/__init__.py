"""The strategies for Fabric."""
