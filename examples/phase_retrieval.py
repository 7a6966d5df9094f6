"""Recover a signal from squared measurements, a tenth of which are corrupted. Saves phase_retrieval.png."""

import matplotlib.pyplot as plt
import numpy as np

import proxkit as pk

rng, t = np.random.default_rng(0), np.linspace(0, 1, 50)
truth = np.sin(6 * np.pi * t) * np.exp(-2 * t) + (t > 0.7)
A = rng.standard_normal((400, 50))
b = (A @ truth) ** 2
b[::10] = b.max() * rng.random(40)

# The signal is nearly orthogonal to the rows with small measurements. The median of a squared Gaussian is 0.455.
rows = A[b < np.median(b)]
x0 = np.linalg.eigh(rows.T @ rows)[1][:, 0] * np.sqrt(np.median(b) / 0.455)
x0 *= np.sign(x0 @ truth)  # The measurements do not determine the sign.

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.2), layout="constrained")
left.plot(t, truth, color="0.8", linewidth=5, label="truth")
for name, loss in {"least squares": pk.SquaredL2(), "L1": pk.L1()}.items():
    objective = loss.compose(lambda x: (A @ x) ** 2, b, jacobian=lambda x: 2 * (A @ x)[:, None] * A)
    result = pk.minimize(objective, x0, history=True)
    errors = np.linalg.norm(result.history.x - truth, axis=1) / np.linalg.norm(truth)
    print(f"{name}: {result.status} after {result.nit} iterations, relative error {errors[-1]:.0e}")
    left.plot(t, result.x, label=name)
    right.semilogy(errors, ".-", label=name)
left.set(title="Recovered signal", xlabel="t")
right.set(title="Relative error", xlabel="iteration")
left.legend()
right.legend()
figure.savefig("phase_retrieval.png", dpi=100)
