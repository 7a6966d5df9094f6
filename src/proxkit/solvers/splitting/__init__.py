"""Operator-splitting methods for ``f(x) + g(x) + sum_i h_i(A_i x - b_i)``.

- `methods`: the public solvers. `term_assignment` assigns the terms of an objective to ``f``, ``g`` and the blocks.
- `iteration`: the restarted iteration that they all run, with `penalties` and `warm_start`.
- `fixed_point`: its operator, which is one of the `primal_updates` (PD3O or ADMM) and then a dual update.
- `linear_system`: the factorization of ADMM, and its limits.
- `flat_space`, `sparse_products` and `kernels`: vector passes, proxes and products, compiled for large NumPy problems.
- `scaling`: diagonal equilibration. `log_det` extends it to a log-determinant.
- `monitor`: the reported states and the schedule of their tests. `polishing` gives them exact zeros and ties.
- `optimality`: the KKT residual, and certificates of infeasibility and unboundedness.
- `two_block`: textbook ADMM, without scaling or restarts.
"""
