"""Undoes what the test run inherited from whatever started it, such as `nohup` or `&`."""

import os
import signal


def reset():
    """An ignored or blocked signal stays so in every child, where the tests rely on its effect."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM):
        if signal.getsignal(number) is signal.SIG_IGN:
            # This process still survives it, as was asked, but a handler does not outlive exec.
            signal.signal(number, lambda *_: None)
    try:
        os.fstat(0)
    except OSError:  # closed, so the next file to be opened would become a child's input
        os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)
