"""From a plain module to a sharded one: options, the plan of units, the mesh and the first values."""
