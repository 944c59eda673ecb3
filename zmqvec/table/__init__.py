"""Results as columns: one array or list per leaf of a space, and one column per info key."""
