"""Update rules and rate policies. Importing this package registers Caffe's own."""

from caffec.solvers import rules
from caffec.solvers.base import SolverType, UpdateSite, solver, solver_types
from caffec.solvers.policies import RatePolicy, rate_policies, rate_policy

__all__ = ["RatePolicy", "SolverType", "UpdateSite", "rate_policies", "rate_policy", "rules", "solver", "solver_types"]
