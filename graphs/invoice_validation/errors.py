"""What can stop a run, or one file."""


class CannotRun(Exception):
    """The run stops. The message names the cause and, where there is one, the fix."""


class LedgerUnavailable(CannotRun):
    """No invoice's fault: the run stops with its tasks open, and can be resumed."""


class Unreadable(Exception):
    """One file cannot be read. It gets a finding, and the batch goes on."""
