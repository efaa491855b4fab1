"""What `lockstep prepare` does. command.py has the steps in their order."""
