"""The way to the experts and back: a sort before their products, and a sum after them."""
