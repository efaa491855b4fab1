"""`python -m lockstep`, and so `torchrun -m lockstep train ...`."""

from lockstep.tools.cli import main

main()
