"""From a graph to its results: lowering, simplifying, fusing, running and replaying."""
