"""How a layer is called: the base classes, the three rules, and what may stand in a stack."""
