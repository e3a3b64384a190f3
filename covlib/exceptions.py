"""The package's exception type."""


class CovlibError(Exception):
    """An error that the user can correct, such as an invalid file, option or device.

    The message states the cause and the remedy. It writes a parameter's name in backticks, which the
    command line replaces with the flag of the same name.
    """
