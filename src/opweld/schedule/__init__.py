"""From a graph of primitives to kernels in the loop IR. `program` lists the steps."""
