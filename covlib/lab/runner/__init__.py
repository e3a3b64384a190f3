"""The runner, which executes the plan of any study and stores the records of its runs."""
