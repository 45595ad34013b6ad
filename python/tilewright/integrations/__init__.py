"""Our kernels inside other libraries. Each module needs its library; the core imports none."""
