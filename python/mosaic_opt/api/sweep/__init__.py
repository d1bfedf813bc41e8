"""`sweep`: `check` for each configuration of a tuning space, in parallel.

An executor's tasks only pass configurations on to checkers, which are processes of our own. So a
crash costs one row, and never breaks the user's pool.
"""

from mosaic_opt.api.sweep.scheduling import sweep as sweep
