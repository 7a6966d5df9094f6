"""A Numba pipeline for kernels that minimizes compilation time. It changes nothing for other Numba functions.

It keeps Numba's semantics, its bytecode analysis and type inference, and LLVM's optimizations. It differs in that:

- `libraries` optimizes a call tree and generates its machine code once. Numba does so again at every level.
- `lowering` and `array_lowering` emit short code for the common operations, and count references only where needed.
- `convention` passes records by reference.
- `inference` resolves each operation once, and `passes` omits the passes that plain loops do not need.

These modules subclass Numba's internals, so `kernel` uses them only with the release that they were tested with.
"""
