"""Update rules and rate policies. Importing this package registers Caffe's own."""

from caffec.solvers import rules
from caffec.solvers.base import SolverType, UpdateSite, solver, solver_types

__all__ = ["SolverType", "UpdateSite", "rules", "solver", "solver_types"]
