"""A whole layer of experts, as a chain of this family's other ops."""
