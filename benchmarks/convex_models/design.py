"""Control, facility location and filter design."""

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from scipy.linalg import expm

import proxkit as pk
from benchmarks.convex_models.model import Model, formulate_problem, scale_dimensions


def _discretize_spring_chain(mass_count, input_count, time_step):
    """The matrices of ``state' = A state + B input`` for a chain of unit masses and springs."""
    identity = np.eye(mass_count)
    stiffness = 2 * identity - np.eye(mass_count, k=1) - np.eye(mass_count, k=-1)
    actuators = identity[:, np.linspace(0, mass_count - 1, input_count).astype(int)]
    derivative = np.block([[0 * identity, identity, 0 * actuators], [-stiffness, 0 * identity, actuators]])
    transition = expm(time_step * np.pad(derivative, [(0, input_count), (0, 0)]))[: 2 * mass_count]
    return np.hsplit(transition, [2 * mass_count])


def build_mpc(rng, size):
    """Bring oscillating masses to rest with little fuel. The variable is all states, then all inputs."""
    (horizon,), (A, B) = scale_dimensions(size, 100), _discretize_spring_chain(10, 4, 0.25)
    state_count, input_count = B.shape
    state_columns = sp.eye_array(horizon * state_count) - sp.kron(sp.eye_array(horizon, k=-1), A)
    dynamics = sp.hstack([state_columns, -sp.kron(sp.eye_array(horizon), B)], format="csr")

    def build_objective(initial_state):
        costs = [pk.SquaredL2() + pk.Box(-3, 3), 2 * pk.L1() + pk.Box(-0.5, 0.5)]
        target = np.pad(A @ initial_state, (0, (horizon - 1) * state_count))
        return pk.SeparableSum(costs, [horizon * state_count, horizon * input_count]) + pk.Affine(dynamics, target)

    def build_formulation(initial_state):
        states, inputs = cp.Variable((horizon, state_count)), cp.Variable((horizon, input_count))
        previous = cp.vstack([initial_state[None], states[:-1]])
        constraints = [
            states == previous @ A.T + inputs @ B.T,
            states <= 3,
            states >= -3,
            inputs <= 0.5,
            inputs >= -0.5,
        ]
        return formulate_problem([states, inputs], cp.sum_squares(states) + 2 * cp.sum(cp.abs(inputs)), *constraints)

    return Model(rng.uniform(-1, 1, state_count), build_objective, build_formulation)


def build_fermat_weber(rng, size):
    """The location with the least weighted distance to clustered customers."""
    (m,) = scale_dimensions(size, 10_000)
    customers = rng.uniform(0, 100, (20, 2))[rng.integers(20, size=m)] + 3 * rng.standard_normal((m, 2))
    repetition = np.tile(np.eye(2), (m, 1))

    def build_objective(demand):
        return pk.GroupL2(2, demand).compose(repetition, customers.ravel())

    def build_formulation(demand):
        location = cp.Variable((1, 2))
        return formulate_problem([location], demand @ cp.norm(np.ones((m, 1)) @ location - customers, 2, axis=1))

    return Model(rng.lognormal(size=m), build_objective, build_formulation)


def build_filter_design(rng, size):
    """The linear-phase low-pass filter with 1% of passband ripple and the least stopband gain, near -50 dB."""
    m, n = scale_dimensions(size, 1800, 120)
    cutoff, frequencies = rng.uniform(0.2, 0.5) * np.pi, np.linspace(0, np.pi, m)
    response = np.cos(np.outer(frequencies, np.arange(n)))
    passband, stopband = response[frequencies <= cutoff], response[frequencies >= cutoff + 7 / n]

    def build_objective(ripple):
        return pk.LinfNorm().compose(stopband) + pk.Box(1 - ripple, 1 + ripple).compose(passband)

    def build_formulation(ripple):
        taps = cp.Variable(n)
        gain = passband @ taps
        return formulate_problem([taps], cp.norm_inf(stopband @ taps), gain >= 1 - ripple, gain <= 1 + ripple)

    return Model(np.full(len(passband), 0.01), build_objective, build_formulation)


BUILDERS = [build_mpc, build_fermat_weber, build_filter_design]
