"""The quantized modules, and the parameter type that holds their weights."""
