"""What all of the runtime shares: graphs, values, the table of ops, and budgets."""
